"""The loss of several forward passes that share an output layer and learn from each other.

With p_a the distribution of pass a, the loss of a token is

    sum_a w_a CE_a + sum_ab W_ab KL(p_a, p_b)

It is fused with the output projection, and its gradient is in closed form.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from ..ops.dtypes import upcast_to_fp32
from ..ops.fused_linear_loss import MIN_CHUNK_SIZE, LossScale, fused_linear_loss, get_chunk_size
from ..ops.topk import argmax_rows
from .cross_entropy import (
    CrossEntropyOutput,
    compute_label_smoothed_loss,
    get_smoothing_weights,
    sum_token_statistics,
)


class JointLossWeights:
    """The weights of the terms. They are on the device, so they may depend on the batch."""

    def __init__(self, num_passes: int, like: Tensor) -> None:
        """Start with weight 1 for each cross-entropy and no other term, on the device of `like`."""
        self.cross_entropy = upcast_to_fp32(like.new_ones(num_passes))
        # Indexed by (teacher, student): the weights of -sum_v p_teacher log p_student, and the
        # part of them through which the teacher has a gradient.
        self.soft_target = self.cross_entropy.new_zeros(num_passes, num_passes)
        self.teacher_gradient = torch.zeros_like(self.soft_target)
        self.negative_entropy = torch.zeros_like(self.cross_entropy)

    def add_soft_target(self, teacher: int, student: int, weight: float | Tensor) -> None:
        """Add `weight` times the cross-entropy of pass `student` with the detached `teacher`."""
        self.soft_target[teacher, student].add_(weight)

    def add_kl_divergence(
        self, teacher: int, student: int, weight: float | Tensor, trains_teacher: bool | Tensor
    ) -> None:
        """Add `weight` KL(p_teacher, p_student). The first is detached unless `trains_teacher`."""
        self.add_soft_target(teacher, student, weight)
        self.negative_entropy[teacher].add_(weight)
        self.teacher_gradient[teacher, student].add_(weight * trains_teacher)


def fused_linear_joint_cross_entropy(
    features: Sequence[Tensor],
    weight: Tensor,
    target: Tensor,
    smoothing: float,
    loss_weights: JointLossWeights,
    loss_scale: LossScale = 1.0,
    count_correct: bool = False,
) -> tuple[CrossEntropyOutput, Tensor]:
    """Return the loss with the statistics of the first pass, and each pass's summed NLL.

    `features` has a (num_tokens, dim) tensor for each pass, and `target` is (num_tokens,).
    """
    num_passes = len(features)
    # A chunk contains all passes over its tokens, and three fp32 tensors of its size exist.
    chunk_size = max(MIN_CHUNK_SIZE, get_chunk_size(weight) // 2) // num_passes * num_passes
    chunk_loss_fn = partial(_compute_chunk_loss, target, smoothing, loss_weights, count_correct)
    interleaved = torch.stack(list(features), 1).flatten(0, 1)
    loss, sums = fused_linear_loss(interleaved, weight, chunk_loss_fn, loss_scale, chunk_size, None)
    return CrossEntropyOutput(loss, *sums[:-num_passes]), sums[-num_passes:]


def _compute_chunk_loss(
    target: Tensor,
    smoothing: float,
    weights: JointLossWeights,
    count_correct: bool,
    logits: Tensor,
    row_slice: slice,
    loss_scale: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    num_passes, vocab_size = len(weights.cross_entropy), logits.size(1)
    target = target[row_slice.start // num_passes : row_slice.stop // num_passes]
    target_index = target[:, None, None].expand(-1, num_passes, 1)
    log_p = upcast_to_fp32(logits).view(-1, num_passes, vocab_size).log_softmax(2)
    p = log_p.softmax(2)  # on a CPU, faster than exp
    expectations = p @ log_p.mT  # (num_tokens, a, b): sum_v p_a log p_b
    nll = -log_p.gather(2, target_index)[..., 0]
    cross_entropy = compute_label_smoothed_loss(nll, log_p.sum(2), smoothing, vocab_size)
    expectation_weights = weights.negative_entropy.diag() - weights.soft_target
    loss = cross_entropy @ weights.cross_entropy + (expectations * expectation_weights).sum((1, 2))
    is_correct = argmax_rows(log_p[:, 0]) == target if count_correct else None
    first_pass_sums = sum_token_statistics(loss, cross_entropy[:, 0], nll[:, 0], is_correct, None)
    sums = torch.cat([first_pass_sums, nll.sum(0)])
    if loss_scale is None:
        return sums, None

    # KL(p_a, p_b) has the gradient p_a (log p_a - log p_b - KL) in the logits of a.
    log_p_weights = (weights.teacher_gradient.sum(1).diag() - weights.teacher_gradient) * loss_scale
    grad = torch.bmm(log_p_weights.expand_as(expectations), log_p)
    grad.sub_((expectations * log_p_weights).sum(2, keepdim=True)).mul_(p)
    # A cross-entropy with the distribution q has the gradient p_b - q in the logits of b.
    p_weights = (weights.cross_entropy + weights.soft_target.sum(0)).diag() - weights.soft_target.T
    grad.baddbmm_((p_weights * loss_scale).expand_as(expectations), p)
    nll_weight, smoothing_weight = get_smoothing_weights(smoothing, vocab_size)
    label_weights = weights.cross_entropy[:, None] * -loss_scale
    grad.add_(label_weights * smoothing_weight)
    grad.scatter_add_(2, target_index, (label_weights * nll_weight).expand_as(target_index))
    return sums, grad.flatten(0, 1)
