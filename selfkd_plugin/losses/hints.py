"""The hint losses of a non-autoregressive student, for one layer.

Each is a sum over tokens, computed in at least fp32. `mask` is (batch, length), False at the
positions to exclude.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops.dtypes import disable_autocast, upcast_to_fp32

MAX_COSINE = 0.9999


def compute_pairwise_cosines(states: Tensor) -> Tensor:
    """Return the cosine of each pair of positions: (..., length, dim) -> (..., length, length)."""
    with disable_autocast(states.device):
        normalized = F.normalize(upcast_to_fp32(states), dim=-1)
        return normalized @ normalized.mT


def hidden_hint_loss(
    student: Tensor,
    teacher: Tensor,
    mask: Tensor,
    min_student_cosine: float,
    max_teacher_cosine: float,
) -> Tensor:
    """Return the sum over sentences of 2 / (T - 1) * sum_{s<t} phi, which is T times phi's mean.

    phi = -log(1 - d_st) where the student's cosine d_st is >= `min_student_cosine` and the
    teacher's is <= `max_teacher_cosine`, and 0 elsewhere. States are (batch, length, dim).
    """
    student_cosines = compute_pairwise_cosines(student)
    pair_mask = (mask[:, :, None] & mask[:, None]).triu(1)
    is_penalised = (
        pair_mask
        & (student_cosines >= min_student_cosine)
        & (compute_pairwise_cosines(teacher) <= max_teacher_cosine)
    )
    phi = -torch.log1p(-student_cosines.clamp_max(MAX_COSINE)) * is_penalised
    return (phi.sum((1, 2)) * 2 / (mask.sum(1) - 1).clamp_min(1)).sum()


def alignment_hint_loss(student: Tensor, teacher: Tensor, mask: Tensor) -> Tensor:
    """Return the mean over heads of KL(teacher's attention, student's), summed over tokens.

    Both are scores before the softmax, -inf at padding: (batch, heads, length, source).
    """
    log_q, log_p = (upcast_to_fp32(scores).log_softmax(-1) for scores in (teacher, student))
    divergence = log_q.exp() * (log_q - log_p).masked_fill(log_q == -torch.inf, 0)
    return (divergence.sum(-1).mean(1) * mask).sum()


def regression_hint_loss(student: Tensor, teacher: Tensor, mask: Tensor) -> Tensor:
    """Return the mean over features of the squared difference, summed over tokens."""
    return ((upcast_to_fp32(student) - upcast_to_fp32(teacher)).square().mean(-1) * mask).sum()
