"""The settings of one training step, which the task passes to the criterion."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from ..losses.self_distillation import SelfKDSettings
from ..models.teacher import Teacher
from ..modules.varlen import ModelInputs, StaticBatchShape
from ..ops.fused_linear_loss import LossScale
from .output_objective import OutputObjective

# (inputs, loss scale) -> (loss, tensors to log). The backward pass may still write to the latter.
Objective = Callable[[ModelInputs, Tensor], tuple[Tensor, list[Tensor]]]


class GraphRunner(Protocol):
    """Runs the forward and backward pass of an objective as a CUDA graph."""

    def __call__(
        self,
        objective: Objective,
        graph_key: tuple[object, ...],
        shape: StaticBatchShape,
        batch: Tensor,
        loss_scale: float,
        /,
    ) -> tuple[Tensor, Tensor]:
        """Return the loss and the concatenated tensors to log.

        Objectives with an equal `graph_key` must launch the same kernels.
        """


@dataclass(frozen=True)
class HintLossConfig:
    """The hint losses and the glancing ratio of one training step."""

    teacher: Teacher | None = None  # None if all hint weights are 0
    hidden_weight: float = 0.0
    alignment_weight: float = 0.0
    regression_weight: float = 0.0
    student_threshold: float = 0.1
    teacher_threshold: float = 0.9
    glancing_ratio: float = 0.0  # target tokens revealed per error of the first decoder pass


class StepContext(NamedTuple):
    """Every field must be hashable: the context is part of the key of a CUDA graph."""

    self_kd_config: SelfKDSettings | None = None  # None during the distillation warm-up
    loss_scale: LossScale = 1.0  # the factor that --fp16 or --amp applies to the loss
    kd_objective: OutputObjective | None = None  # replaces the translation loss
    rdrop_weight: float = 0.0  # if nonzero, the batch contains each sentence pair twice
    graph_runner: GraphRunner | None = None  # None in eager mode
    hint_config: HintLossConfig = HintLossConfig()
