"""The task mixin for mixed precision, fused optimizers and the StepContext of each step."""

import gc
import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from fairseq.criterions import FairseqCriterion
from fairseq.data.iterators import EpochBatchIterator
from fairseq.models import BaseFairseqModel
from fairseq.optim import FairseqOptimizer
from fairseq.trainer import Trainer
from omegaconf import DictConfig

from ..checkpoint.compatibility import find_dictionary_mismatch
from ..checkpoint.dictionaries import get_stored_dictionaries, serialize_dictionaries
from ..checkpoint.files import PLUGIN_STATE_KEY
from ..criterions.base import CriterionOutput
from ..criterions.step_context import StepContext
from ..data.collation import Sample
from ..errors import UserError
from ..flags import ConfigGroup
from ..optim.ema import install_fused_ema
from ..optim.fused_adam import install_fused_adam
from ..optim.muon import mark_muon_parameters
from ..training.allocator import configure_cpu_allocator
from ..training.precision import check_precision, get_autocast_context, uses_bf16
from .generation import GenerationMixin

logger = logging.getLogger(__name__)


class FastTrainingMixin(GenerationMixin):
    """Implements `training.hooks.TrainerHooks`, which documents when each hook is called."""

    has_started = False

    @property
    def task_config(self) -> DictConfig:
        """The task's flags. A legacy task has them in a Namespace, with the same attributes."""
        return getattr(self, "args", None) or self.cfg

    @property
    def languages(self) -> tuple[str | None, ...]:
        return tuple(
            getattr(self.task_config, name, None) for name in ("source_lang", "target_lang")
        )

    def load_dataset(self, *args: Any, **kwargs: Any) -> None:
        # fairseq's default, -1, is not a valid ratio, and fails if a `train1` split exists.
        if getattr(self.task_config, "upsample_primary", None) == -1:
            self.task_config.upsample_primary = 1
        return super().load_dataset(*args, **kwargs)

    def build_model(self, cfg: ConfigGroup, *args: Any, **kwargs: Any) -> BaseFairseqModel:
        check_precision(self.task_config)
        return super().build_model(cfg, *args, **kwargs)

    def build_criterion(
        self, cfg: ConfigGroup, *args: object, **kwargs: object
    ) -> FairseqCriterion:
        criterion = super().build_criterion(cfg, *args, **kwargs)
        # Autocast is entered inside `forward`, since fairseq's train_step disables an outer one.
        criterion.forward = partial(self._forward_with_autocast, criterion.forward)
        return criterion

    def _forward_with_autocast(
        self,
        forward: Callable[..., CriterionOutput],
        model: BaseFairseqModel,
        *args: object,
        **kwargs: object,
    ) -> CriterionOutput:
        with get_autocast_context(self.task_config, model):
            return forward(model, *args, **kwargs)

    def on_before_load_checkpoint(self, trainer: Trainer) -> None:
        install_fused_ema(trainer)
        mark_muon_parameters(trainer)

    def on_train_begin(self, trainer: Trainer, epoch_iterator: EpochBatchIterator) -> None:
        self.has_started = True
        install_fused_adam(trainer.optimizer)
        gc.freeze()  # exclude fairseq's long-lived objects from garbage collection
        if trainer.device.type == "cpu":
            configure_cpu_allocator()
        if uses_bf16(self.task_config, trainer.device):
            logger.info("precision: bf16 arithmetic on fp32 weights")

    def on_train_end(self, num_updates: int, reason: str) -> None:
        """Do nothing by default."""

    def build_step_context(self, update_num: int) -> StepContext:
        """Return the criterion's settings for update `update_num`, except for the loss scale."""
        raise NotImplementedError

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
        """Run the base task's train_step, with this step's StepContext set on `criterion`."""
        run_step = partial(
            super().train_step, sample, model, criterion, optimizer, update_num, *args, **kwargs
        )
        # `criterion` may be a DDP wrapper, which forwards attribute lookups but fails isinstance.
        if not hasattr(criterion, "use_step_context"):
            return run_step()
        if not self.has_started:
            raise UserError(
                "the plugin's tasks start in fairseq.checkpoint_utils.load_checkpoint, "
                "which this training loop has not called"
            )
        context = self.build_step_context(update_num)._replace(
            loss_scale=_get_loss_scale(optimizer)
        )
        with criterion.use_step_context(context):
            return run_step()

    def state_dict(self) -> dict[str, Any]:
        dictionaries = self.source_dictionary, self.target_dictionary
        return {**super().state_dict(), **serialize_dictionaries(*dictionaries, self.languages)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        states = state_dict, self.state_dict()
        stored, current = (get_stored_dictionaries({"task_state": state}) for state in states)
        if mismatch := find_dictionary_mismatch(stored, current, "the data directory"):
            raise UserError(f"the checkpoint was trained with {mismatch}")
        super().load_state_dict(
            {key: value for key, value in state_dict.items() if key != PLUGIN_STATE_KEY}
        )


def _get_loss_scale(optimizer: FairseqOptimizer) -> float:
    """Return the factor that --fp16 or --amp will apply to the loss."""
    scaler = getattr(optimizer, "scaler", None)
    if scaler is None:
        return 1.0
    return scaler.get_scale() if hasattr(scaler, "get_scale") else scaler.loss_scale
