"""--aio-kd: the flags, the students of each update, and the start of the second stage."""

import logging
from dataclasses import dataclass, replace
from typing import Optional

import numpy as np
from fairseq.data.iterators import EpochBatchIterator
from fairseq.dataclass import FairseqDataclass
from fairseq.trainer import Trainer
from torch import Tensor
from torch.optim import Optimizer

from ...checkpoint.pruning import DEFAULT_MIN_STUDENT_LAYERS, list_student_depths
from ...criterions.aio_kd import AIOKDObjective
from ...errors import UserError
from ...flags import make_flag_field
from ...losses.aio_kd import NUM_STUDENTS, AIOKDSettings
from ..warmup import get_final_update
from .base import TrainingMethod

logger = logging.getLogger(__name__)


@dataclass
class AIOKDConfig(FairseqDataclass):
    aio_kd: bool = make_flag_field(
        "AIO-KD: also train the model's first layers as students of the whole model", False
    )
    aio_kd_first_stage_updates: Optional[int] = make_flag_field(
        "updates before the optimizer is reset and the students learn from each other"
    )
    aio_kd_weight: Optional[float] = make_flag_field(
        "weight of the KL divergence between the whole model and a student (default: 5.5)"
    )
    aio_kd_mutual_weight: Optional[float] = make_flag_field(
        "weight of the KL divergence between the students (default: 0.5)"
    )
    aio_kd_detach_ratio: Optional[float] = make_flag_field(
        "the whole model gets no gradient from a student with at least this multiple of its loss "
        "(default: 1.1)"
    )
    aio_kd_min_layers: Optional[int] = make_flag_field(
        "minimum depth of a student's encoder and decoder (default: 2)"
    )


class AIOKDMethod(TrainingMethod):
    name = "aio_kd"
    options = "first_stage_updates", "weight", "mutual_weight", "detach_ratio", "min_layers"

    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer)
        values, model = self.get_option_values(trainer.task.cfg), trainer.get_model()
        if "first_stage_updates" not in values:
            raise UserError("--aio-kd needs --aio-kd-first-stage-updates, such as half of the run")
        self.first_stage_updates = int(values.pop("first_stage_updates"))
        min_layers = int(values.pop("min_layers", DEFAULT_MIN_STUDENT_LAYERS))
        depths = len(model.encoder.layers), len(model.decoder.layers)
        if not 1 <= min_layers <= min(depths):
            raise UserError(
                f"--aio-kd-min-layers must be from 1 to {min(depths)} for a model with "
                f"{depths[0]} + {depths[1]} layers, got {min_layers}"
            )
        self.student_depths = list_student_depths(*depths, min_layers)
        self.settings = AIOKDSettings(**values)

    def on_train_begin(self, epoch_iterator: EpochBatchIterator) -> None:
        final_update, limiting_flag = get_final_update(self.trainer, epoch_iterator)
        if final_update <= self.first_stage_updates:
            logger.warning(
                "no mutual learning in this run: %s ends it within --aio-kd-first-stage-updates %d",
                limiting_flag,
                self.first_stage_updates,
            )

    def on_step_begin(self, update_num: int) -> None:
        if update_num == self.first_stage_updates:
            reset_optimizer_state(self.trainer.optimizer.optimizer)

    def build_objective(self, update_num: int, is_dry_run: bool) -> AIOKDObjective:
        if is_dry_run:
            return AIOKDObjective((max(self.student_depths),) * NUM_STUDENTS, self.settings)
        # All ranks draw the same students, so none waits for another's deeper ones.
        rng = np.random.default_rng([self.trainer.cfg.common.seed, update_num])
        indices = rng.integers(len(self.student_depths), size=NUM_STUDENTS)
        is_first_stage = update_num < self.first_stage_updates
        return AIOKDObjective(
            tuple(self.student_depths[index] for index in indices),
            replace(self.settings, mutual_weight=0.0) if is_first_stage else self.settings,
        )


def reset_optimizer_state(optimizer: Optimizer) -> None:
    """Zero the moments and the step counts. Not every optimizer would rebuild a deleted state."""
    for state in optimizer.state.values():
        for name, value in state.items():
            state[name] = value.zero_() if isinstance(value, Tensor) else 0
