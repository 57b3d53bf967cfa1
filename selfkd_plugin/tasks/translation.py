"""`selfkd_translation`: fairseq's translation task, with distillation and faster training."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Optional

from fairseq.criterions import FairseqCriterion
from fairseq.data import FairseqDataset
from fairseq.data.iterators import EpochBatchIterator
from fairseq.dataclass import ChoiceEnum
from fairseq.models import BaseFairseqModel
from fairseq.optim import FairseqOptimizer
from fairseq.tasks import register_task
from fairseq.tasks.translation import TranslationConfig
from fairseq.trainer import Trainer

from ..criterions.base import CriterionOutput
from ..criterions.kd_objective import KD_LOSSES, KDObjective
from ..criterions.output_objective import OutputObjective
from ..criterions.self_distillation import SelfKDCrossEntropy
from ..criterions.step_context import GraphRunner, StepContext
from ..data.augmentation import AugmentationConfig, BatchAugmenter
from ..data.collation import Sample
from ..data.packing import add_static_batch
from ..errors import UserError, format_flag_name
from ..flags import check_non_negative, make_flag_field
from ..generation.hypothesis import Generator
from ..losses.annealing_kd import NUM_ANNEALING_STAGES
from ..models.transformer import SelfKDTransformer
from ..text.manifest import Manifest
from ..text.tags import TAGS_KEY
from ..training.gpu_path import GRAPH_PATHS, build_cuda_graph_runner
from ..training.methods.base import TrainingMethod
from ..training.methods.selection import TrainingMethodConfig, select_training_method
from ..training.shards import get_shard_directories
from ..training.warmup import get_final_update
from .batched_translation import BatchedTranslationTask
from .collation import LayoutCollationMixin
from .config import SelfDistillationConfig
from .self_distillation import SelfDistillationMixin

logger = logging.getLogger(__name__)

GPUPath: Any = ChoiceEnum(["auto", "eager", *GRAPH_PATHS])
KDMethod: Any = ChoiceEnum(list(KD_LOSSES))


@dataclass
class SelfKDTranslationConfig(
    SelfDistillationConfig, AugmentationConfig, TrainingMethodConfig, TranslationConfig
):
    gpu_path: GPUPath = make_flag_field(
        "how a GPU runs a step; auto is the fastest path that passes the device check", "auto"
    )
    teacher_path: Optional[str] = make_flag_field(
        "the teacher's checkpoint for --kd-method; a:b is an ensemble"
    )
    kd_method: Optional[KDMethod] = make_flag_field(
        "knowledge distillation loss on a teacher's predictions"
    )
    kd_annealing_updates: Optional[int] = make_flag_field(
        "updates in the first stage of --kd-method annealing"
    )
    shortlist: Optional[str] = make_flag_field(
        "in decoding, search only the subwords that this output of `selfkd shortlist` selects"
    )


@register_task("selfkd_translation", dataclass=SelfKDTranslationConfig)
class SelfKDTranslationTask(SelfDistillationMixin, LayoutCollationMixin, BatchedTranslationTask):
    kd_end_update = math.inf
    graph_runner: GraphRunner | None = None
    training_method: TrainingMethod | None = None

    def on_before_load_checkpoint(self, trainer: Trainer) -> None:
        cfg, self.student = self.cfg, trainer.get_model()
        if cfg.shortlist:
            raise UserError(f"--shortlist {cfg.shortlist} applies to decoding, not to training")
        if method_class := select_training_method(cfg):
            _check_fused_loss_support(trainer, format_flag_name(method_class.name))
            self.training_method = method_class(trainer)  # first, since it may add parameters
        super().on_before_load_checkpoint(trainer)
        check_non_negative(cfg, "kd_annealing_updates")
        if bool(cfg.kd_method) != bool(cfg.teacher_path):
            raise UserError("--kd-method and --teacher-path require each other")
        if (cfg.kd_annealing_updates is None) == (str(cfg.kd_method) == "annealing"):
            raise UserError("--kd-method annealing and --kd-annealing-updates require each other")
        self.augmenter = BatchAugmenter(self, self.student.max_positions(), self._get_tag_ids())
        if cfg.kd_method and (cfg.consistency_weight or cfg.both_directions_updates):
            raise UserError(
                f"--kd-method {cfg.kd_method} cannot be combined with --consistency-weight or "
                "--both-directions-updates"
            )
        if cfg.kd_method or cfg.consistency_weight:
            flag = "--kd-method" if cfg.kd_method else "--consistency-weight"
            _check_fused_loss_support(trainer, flag)
        if cfg.kd_method:
            self.get_teachers_on_device(self.student)  # reject an invalid teacher before training

    def build_generator(self, *args: Any, **kwargs: Any) -> Generator:
        generator = super().build_generator(*args, **kwargs)
        if self.cfg.shortlist:
            self.attach_shortlist(generator, Path(self.cfg.shortlist))
        return generator

    def _get_tag_ids(self) -> list[int]:
        """Return the indices of the source tags that `selfkd prepare --tag` wrote to any shard."""
        manifests = filter(None, map(Manifest.read, get_shard_directories(self.cfg.data)))
        tags = (manifest.settings.get(TAGS_KEY, {}) for manifest in manifests)
        return [self.src_dict.index(symbol) for symbols in tags for symbol in symbols.values()]

    def on_train_begin(self, trainer: Trainer, epoch_iterator: EpochBatchIterator) -> None:
        final_update, limiting_flag = get_final_update(trainer, epoch_iterator)
        if final_update <= self.cfg.consistency_warmup_updates:
            logger.warning(
                "no second pass in this run: %s ends it within --consistency-warmup-updates %d",
                limiting_flag,
                self.cfg.consistency_warmup_updates,
            )
        if (annealing_updates := self.cfg.kd_annealing_updates) is not None:
            if final_update <= annealing_updates:
                raise UserError(
                    f"{limiting_flag} would end the run within "
                    f"--kd-annealing-updates {annealing_updates}"
                )
            self.kd_end_update = annealing_updates
        if self.cfg.kd_method:
            self.check_teacher_positions(epoch_iterator.dataset)
        if self.training_method:
            self.training_method.on_train_begin(epoch_iterator)
        has_custom_train_step = type(self).train_step is not SelfKDTranslationTask.train_step
        self.graph_runner = build_cuda_graph_runner(trainer, has_custom_train_step)
        epoch_iterator.collate_fn.add_layouts = self.get_layout_fn(epoch_iterator.dataset)
        trainer._prepare_sample = partial(self._prepare_sample, trainer, trainer._prepare_sample)
        super().on_train_begin(trainer, epoch_iterator)

    @property
    def needs_memory_check(self) -> bool:
        # The first graph should be the largest, so that the others fit in its memory.
        return super().needs_memory_check or bool(
            self.cfg.consistency_weight or self.training_method or self.graph_runner
        )

    def train_step(
        self,
        sample: Sample,
        model: BaseFairseqModel,
        criterion: FairseqCriterion,
        optimizer: FairseqOptimizer,
        update_num: int,
        *args: object,
        **kwargs: object,
    ) -> CriterionOutput:
        if self.training_method and not self.is_dry_run:
            self.training_method.on_step_begin(update_num)
        return super().train_step(sample, model, criterion, optimizer, update_num, *args, **kwargs)

    def build_step_context(self, update_num: int) -> StepContext:
        return (
            super()
            .build_step_context(update_num)
            ._replace(
                kd_objective=self._build_kd_objective(update_num),
                rdrop_weight=self._get_rdrop_weight(update_num),
                graph_runner=self.graph_runner,
            )
        )

    def _build_kd_objective(self, update_num: int) -> OutputObjective | None:
        if self.training_method:
            return self.training_method.build_objective(update_num, self.is_dry_run)
        if not self.cfg.kd_method or update_num >= self.kd_end_update:
            return None
        annealing_stage = NUM_ANNEALING_STAGES * update_num // self.kd_end_update
        return KDObjective(
            KD_LOSSES[str(self.cfg.kd_method)],
            self.get_teachers_on_device(self.student),
            progress=annealing_stage / NUM_ANNEALING_STAGES,
        )

    def _get_rdrop_weight(self, update_num: int) -> float:
        is_enabled = self.is_dry_run or update_num >= self.cfg.consistency_warmup_updates
        return self.cfg.consistency_weight if is_enabled else 0.0

    def get_layout_fn(self, dataset: FairseqDataset) -> Callable[[Sample], Sample]:
        if (
            self.graph_runner
            and not self.augmenter.is_enabled
            and dataset is self.datasets[self.training_split]
        ):
            return partial(add_static_batch, pad=self.tgt_dict.pad())
        return super().get_layout_fn(dataset)

    def _prepare_sample(
        self,
        trainer: Trainer,
        move_to_device: Callable[..., tuple[Sample, bool]],
        sample: Sample,
        **kwargs: object,
    ) -> tuple[Sample, bool]:
        """Augment a training batch on the host. Loader workers do not know the update number."""
        if sample and self.student.training:
            if self.training_method:
                sample = self.training_method.prepare_sample(sample)
            is_static = self.graph_runner is not None
            if self.augmenter.is_enabled or (is_static and "static_batch" not in sample):
                update_num = trainer.get_num_updates()
                duplicate = bool(self._get_rdrop_weight(update_num))
                passes = self.augmenter.make_pairs(sample, update_num, duplicate)
                sample = self.augmenter.collate(passes, is_static)
            elif is_static:  # do not copy the padded tensors to the device
                sample = {
                    "nsentences": sample["nsentences"],
                    "ntokens": sample["ntokens"],
                    "static_batch": sample["static_batch"],
                }
        return move_to_device(sample, **kwargs)


def _check_fused_loss_support(trainer: Trainer, flag: str) -> None:
    criterion = trainer.get_criterion()
    is_supported = isinstance(criterion, SelfKDCrossEntropy) and not criterion.ignore_prefix_size
    if not (is_supported and isinstance(trainer.get_model(), SelfKDTransformer)):
        raise UserError(
            f"{flag} needs a selfkd_* architecture and --criterion "
            "selfkd_cross_entropy, with no --ignore-prefix-size"
        )
