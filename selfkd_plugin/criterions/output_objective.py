"""The interface of a loss that replaces the translation loss."""

from typing import NamedTuple, Protocol

from torch import Tensor

from ..data.collation import Sample
from ..losses.cross_entropy import CrossEntropyOutput
from ..models.transformer import PackedOutput, SelfKDTransformer
from ..modules.varlen import ModelInputs
from ..ops.fused_linear_loss import LossScale

# The logging key of the summed NLL of passes that exist only in training.
AUXILIARY_NLL_KEY = "aux_nll_loss"


class ForwardPass(NamedTuple):
    """The model's forward pass over a training batch, and the criterion's settings."""

    model: SelfKDTransformer
    inputs: ModelInputs
    output: PackedOutput
    sample: Sample  # empty in a CUDA graph
    label_smoothing: float
    loss_scale: LossScale
    count_correct: bool
    rdrop_weight: float  # if nonzero, the second half of the batch repeats the first
    logging_output: dict[str, Tensor]  # for the objective's own keys, the same in every step


class OutputObjective(Protocol):
    def compute_loss(self, forward_pass: ForwardPass) -> CrossEntropyOutput:
        """Return the loss, with the statistics of the model's own cross-entropy."""
