"""`hint_nat_translation`: trains and decodes a non-autoregressive model, with an optional teacher.

The task accepts any `NonAutoregressiveModel` and any `FusedCriterion` that sets
`is_non_autoregressive`. `build_nat_generator` selects the generator by the model's class.
"""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Optional

from fairseq.criterions import CRITERION_REGISTRY, FairseqCriterion
from fairseq.data.iterators import EpochBatchIterator
from fairseq.dataclass import ChoiceEnum
from fairseq.models import ARCH_MODEL_REGISTRY, BaseFairseqModel
from fairseq.tasks import register_task
from fairseq.tasks.translation import TranslationConfig
from fairseq.trainer import Trainer
from omegaconf import DictConfig, open_dict

from ..criterions.base import FusedCriterion
from ..criterions.step_context import HintLossConfig, StepContext
from ..errors import UserError
from ..flags import ConfigGroup, check_non_negative, make_flag_field
from ..generation.hypothesis import Generator
from ..generation.nat_generator import build_nat_generator
from ..generation.nat_options import check_nat_options
from ..generation.option_ranges import check_ranges
from ..models.nat import HintNAT, NonAutoregressiveModel
from ..models.student import check_decoder_depth, copy_decoder_layers, copy_encoder_and_embeddings
from ..models.teacher import check_teacher_config
from ..training.warmup import get_final_update
from .batched_translation import BatchedTranslationTask
from .collation import LayoutCollationMixin
from .config import SelfDistillationConfig, build_self_kd_settings, get_explicit_selfkd_flags
from .self_distillation import DistillationScheduleMixin

DEFAULT_NUM_CANDIDATES = 9  # with a teacher to rescore them
INITIAL_GLANCING_RATIO = 0.5
Preset: Any = ChoiceEnum(["paper", "tuned"])


@dataclass
class HintNATConfig(SelfDistillationConfig, TranslationConfig):
    selfkd_alpha: Optional[float] = make_flag_field(
        "weight of self-distillation, which is off by default under this task"
    )
    teacher_path: Optional[str] = make_flag_field(
        "the teacher's checkpoint, for hints and for rescoring"
    )
    hint_hidden_weight: float = make_flag_field("weight of the hint on hidden states", 5.0)
    hint_alignment_weight: float = make_flag_field("weight of the hint on cross-attention", 1.0)
    hint_regression_weight: float = make_flag_field(
        "weight of regression on the teacher's states", 0.0
    )
    hint_student_threshold: float = make_flag_field(
        "penalise student cosine similarities of at least this value", 0.1
    )
    hint_teacher_threshold: float = make_flag_field(
        "apply that penalty only where the teacher's similarity is at most this value", 0.9
    )
    nat_preset: Preset = make_flag_field(
        "tuned adds the teacher's encoder and glancing, and to hint_nat a length predictor and "
        "collapsed repeats",
        "paper",
    )
    nat_init_from_teacher: bool = make_flag_field(
        "initialise the encoder and embeddings from the teacher", False
    )
    nat_init_decoder_from_teacher: bool = make_flag_field(
        "initialise the decoder's layers from the teacher's, matched evenly", False
    )
    nat_glancing: bool = make_flag_field(
        "reveal target tokens in proportion to the errors of a first decoder pass", False
    )
    nat_candidates: Optional[int] = make_flag_field(
        "outputs for the teacher to rescore (default: 9 with --teacher-path; 1 in --eval-bleu)"
    )
    nat_collapse_repeats: bool = make_flag_field(
        "remove each output token that equals its predecessor", False
    )


@register_task("hint_nat_translation", dataclass=HintNATConfig)
class HintNATTask(DistillationScheduleMixin, LayoutCollationMixin, BatchedTranslationTask):
    final_update = math.inf
    final_glancing_ratio = FusedCriterion.final_glancing_ratio

    @property
    def hint_weights(self) -> tuple[float, float, float]:
        cfg = self.cfg
        return cfg.hint_hidden_weight, cfg.hint_alignment_weight, cfg.hint_regression_weight

    def build_model(self, cfg: ConfigGroup, from_checkpoint: bool = False) -> BaseFairseqModel:
        if str(self.cfg.nat_preset) == "tuned" and not from_checkpoint:
            self.cfg.nat_init_from_teacher = self.cfg.nat_glancing = True
            architecture = getattr(cfg, "_name", None) or cfg.arch
            if issubclass(ARCH_MODEL_REGISTRY.get(architecture, object), HintNAT):
                # These are stored in the model's config, so generation needs no flag for them.
                with open_dict(cfg) if isinstance(cfg, DictConfig) else nullcontext():
                    cfg.nat_predict_length = cfg.collapses_repeats = True
        model = super().build_model(cfg, from_checkpoint)
        _check_non_autoregressive(model)
        return model

    def on_before_load_checkpoint(self, trainer: Trainer) -> None:
        super().on_before_load_checkpoint(trainer)
        cfg, self.student, criterion = self.cfg, trainer.get_model(), trainer.get_criterion()
        _check_criterion(criterion, self.student)
        self.final_glancing_ratio = criterion.final_glancing_ratio
        if cfg.selfkd_alpha:
            depths = len(self.student.encoder.layers), len(self.student.decoder.layers)
            self.self_kd_settings = build_self_kd_settings(cfg, *depths)
        elif cfg.selfkd_alpha is None and (flags := get_explicit_selfkd_flags(cfg)):
            raise UserError(
                f"{flags[0]} needs --selfkd-alpha, such as 1: --task hint_nat_translation has no "
                "self-distillation by default"
            )
        check_non_negative(
            cfg, "hint_hidden_weight", "hint_alignment_weight", "hint_regression_weight"
        )
        uses_teacher_decoder = any(self.hint_weights) or cfg.nat_init_decoder_from_teacher
        if (uses_teacher_decoder or cfg.nat_init_from_teacher) and not cfg.teacher_path:
            raise UserError(
                "hints, --nat-init-* and --nat-preset tuned need --teacher-path; "
                "to train without one, "
                "pass --hint-hidden-weight 0 --hint-alignment-weight 0"
            )
        if uses_teacher_decoder:
            check_decoder_depth(self.teacher, self.student)
        matching_flags = ["decoder_attention_heads"] * bool(cfg.hint_alignment_weight)
        matching_flags += ["decoder_embed_dim"] * bool(cfg.hint_regression_weight)
        if matching_flags:
            check_teacher_config(self.teacher, self.student, matching_flags)
        if cfg.nat_init_from_teacher:  # a checkpoint, loaded next, replaces these weights
            copy_encoder_and_embeddings(self.teacher, self.student)
        if cfg.nat_init_decoder_from_teacher:
            copy_decoder_layers(self.teacher, self.student)

    def on_train_begin(self, trainer: Trainer, epoch_iterator: EpochBatchIterator) -> None:
        dataset = epoch_iterator.dataset
        if any(self.hint_weights):
            self.check_teacher_positions(dataset)
        if hasattr(self.student, "length_offset"):
            offset = round(float(dataset.tgt_sizes.mean() - dataset.src_sizes.mean()))
            self.student.length_offset.fill_(offset)
            if trainer._ema is not None:
                trainer._ema.get_model().length_offset.fill_(offset)
        self.final_update, _ = get_final_update(trainer, epoch_iterator)
        super().on_train_begin(trainer, epoch_iterator)

    def build_step_context(self, update_num: int) -> StepContext:
        context = super().build_step_context(update_num)
        return context._replace(hint_config=self.build_hint_config(update_num))

    def build_hint_config(self, update_num: int) -> HintLossConfig:
        """The glancing ratio decays linearly from the first update to the final one."""
        cfg, progress = self.cfg, min(update_num / self.final_update, 1)
        initial_ratio = INITIAL_GLANCING_RATIO
        ratio = initial_ratio + (self.final_glancing_ratio - initial_ratio) * progress
        return HintLossConfig(
            teacher=self.get_teacher_on_device(self.student) if any(self.hint_weights) else None,
            hidden_weight=cfg.hint_hidden_weight,
            alignment_weight=cfg.hint_alignment_weight,
            regression_weight=cfg.hint_regression_weight,
            student_threshold=cfg.hint_student_threshold,
            teacher_threshold=cfg.hint_teacher_threshold,
            glancing_ratio=ratio if cfg.nat_glancing else 0.0,
        )

    def build_generator(
        self,
        models: Sequence[BaseFairseqModel],
        args: ConfigGroup,
        *extra_args: object,
        **kwargs: object,
    ) -> Generator:
        cfg, model = self.cfg, models[0]
        _check_non_autoregressive(model)
        options = self.get_generation_options(models, args)
        check_nat_options(options)
        num_candidates = cfg.nat_candidates
        if num_candidates is None:
            num_candidates = DEFAULT_NUM_CANDIDATES if cfg.teacher_path and not cfg.eval_bleu else 1
        check_ranges(nat_candidates=num_candidates)
        if num_candidates > 1:
            if not cfg.teacher_path:
                raise UserError(
                    f"--nat-candidates {num_candidates}: expected 1, or more with --teacher-path"
                )
            # Loading it here rejects an invalid teacher before decoding.
            self.rescoring_models = (self.get_teacher_on_device(model),)
        return build_nat_generator(
            model,
            self.tgt_dict,
            options,
            num_candidates,
            self.get_teacher_on_device,
            cfg.nat_collapse_repeats,
        )


def _check_non_autoregressive(model: BaseFairseqModel) -> None:
    if not isinstance(model, NonAutoregressiveModel):
        raise UserError(
            "--task hint_nat_translation needs a hint_nat model, a ctc_nat or a dag_nat, "
            f"not a {type(model).__name__}"
        )


def _check_criterion(criterion: FairseqCriterion, model: BaseFairseqModel) -> None:
    name = getattr(model, "criterion_name", None)
    if name and not isinstance(criterion, CRITERION_REGISTRY[name]):
        raise UserError(f"a {model.model_name} model needs --criterion {name}")
    if not (isinstance(criterion, FusedCriterion) and criterion.is_non_autoregressive):
        raise UserError(
            "--task hint_nat_translation needs a non-autoregressive criterion, "
            f"not {type(criterion).__name__}"
        )
