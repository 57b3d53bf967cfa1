"""The public self-distillation mixin, for any task whose model is a TransformerModel."""

import logging
from argparse import ArgumentParser

from fairseq.criterions import FairseqCriterion
from fairseq.data.iterators import EpochBatchIterator
from fairseq.dataclass.utils import gen_parser_from_dataclass
from fairseq.models import BaseFairseqModel
from fairseq.models.transformer import TransformerModelBase
from fairseq.trainer import Trainer

from ..criterions.self_distillation import SelfKDCrossEntropy
from ..criterions.step_context import StepContext
from ..errors import UserError
from ..flags import ConfigGroup
from ..losses.self_distillation import SelfKDSettings
from ..models.nat import NonAutoregressiveModel
from ..models.transformer import PackedModel
from ..training.memory_check import run_memory_check_step
from ..training.warmup import DistillationWarmup
from .config import SelfDistillationConfig, build_self_kd_settings, get_explicit_selfkd_flags
from .fast_training import FastTrainingMixin

logger = logging.getLogger(__name__)


class DistillationScheduleMixin(FastTrainingMixin):
    """Applies `self_kd_settings`, if a subclass sets them, after the distillation warm-up."""

    self_kd_settings: SelfKDSettings | None = None
    distillation_warmup: DistillationWarmup | None = None
    is_dry_run = False  # True during the memory check, which enables every loss

    def on_train_begin(self, trainer: Trainer, epoch_iterator: EpochBatchIterator) -> None:
        super().on_train_begin(trainer, epoch_iterator)
        if self.self_kd_settings:
            self.distillation_warmup = warmup = DistillationWarmup(
                self.task_config.selfkd_warmup_updates, trainer, epoch_iterator
            )
            logger.info(
                "self-distillation after %d updates: %s", warmup.num_updates, self.self_kd_settings
            )
        if self.needs_memory_check:
            self.is_dry_run = True
            run_memory_check_step(trainer, epoch_iterator, self.train_step)
            self.is_dry_run = False

    @property
    def needs_memory_check(self) -> bool:
        return self.self_kd_settings is not None

    def on_train_end(self, num_updates: int, reason: str) -> None:
        if self.distillation_warmup:
            self.distillation_warmup.warn_if_never_reached(num_updates, reason)

    def build_step_context(self, update_num: int) -> StepContext:
        is_enabled = (
            self.is_dry_run
            or self.distillation_warmup is None
            or self.distillation_warmup.is_finished(update_num)
        )
        return StepContext(self_kd_config=self.self_kd_settings if is_enabled else None)


class SelfDistillationMixin(DistillationScheduleMixin):
    """List it first in a task's bases, and SelfDistillationConfig in the bases of its config."""

    @classmethod
    def add_args(cls, parser: ArgumentParser) -> None:
        super().add_args(parser)
        gen_parser_from_dataclass(parser, SelfDistillationConfig())  # for tasks with no dataclass

    def build_model(self, cfg: ConfigGroup, *args: object, **kwargs: object) -> BaseFairseqModel:
        if not hasattr(self.task_config, "selfkd_alpha"):
            raise UserError(f"{type(self).__name__}'s config must extend SelfDistillationConfig")
        return super().build_model(cfg, *args, **kwargs)

    def build_criterion(
        self, cfg: ConfigGroup, *args: object, **kwargs: object
    ) -> FairseqCriterion:
        criterion = super().build_criterion(cfg, *args, **kwargs)
        if not isinstance(criterion, SelfKDCrossEntropy):
            if flags := get_explicit_selfkd_flags(self.task_config):
                raise UserError(f"{flags[0]} needs --criterion selfkd_cross_entropy")
            logger.warning("no self-distillation: that needs --criterion selfkd_cross_entropy")
        return criterion

    def on_before_load_checkpoint(self, trainer: Trainer) -> None:
        super().on_before_load_checkpoint(trainer)
        model = trainer.get_model()
        if isinstance(model, NonAutoregressiveModel):
            raise UserError(
                f"the non-autoregressive model {type(model).__name__} "
                "needs --task hint_nat_translation"
            )
        if (
            isinstance(trainer.get_criterion(), SelfKDCrossEntropy)
            and self.task_config.selfkd_alpha != 0
        ):
            if not isinstance(model, TransformerModelBase):
                raise UserError(
                    f"self-distillation needs a subclass of fairseq's TransformerModel, and "
                    f"{type(model).__name__} is not one: use --arch selfkd_transformer"
                )
            _check_activation_checkpointing(model)
            depths = len(model.encoder.layers), len(model.decoder.layers)
            self.self_kd_settings = build_self_kd_settings(self.task_config, *depths)


def _check_activation_checkpointing(model: BaseFairseqModel) -> None:
    """fairseq's wrapper gives a layer no gradient unless one of its inputs needs one."""
    if isinstance(model, PackedModel) or not model.cfg.checkpoint_activations:
        return
    embeddings = [
        parameter for name, parameter in model.encoder.named_parameters() if "embed" in name
    ]
    if not any(parameter.requires_grad for parameter in embeddings):
        raise UserError(
            "with frozen embeddings, fairseq's --checkpoint-activations would train no encoder "
            "layer: remove that flag, or use --arch selfkd_transformer"
        )
