"""A softmax that also gives its normaliser."""

import torch
from torch import Tensor


def compute_softmax_and_log_partition(logits: Tensor, in_place: bool) -> tuple[Tensor, Tensor]:
    """Return the softmax and the logsumexp of each row, with one exponential for each element."""
    max_logits = logits.amax(1)
    p = torch.softmax(logits, 1, out=logits) if in_place else torch.softmax(logits, 1)
    # Computed from the most probable token, whose probability cannot underflow.
    return p, max_logits - p.amax(1).log()
