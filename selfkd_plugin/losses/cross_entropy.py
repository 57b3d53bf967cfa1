"""Label-smoothed cross-entropy fused with the output projection, with a closed-form gradient."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..ops.compilation import maybe_compile
from ..ops.dtypes import get_compute_dtype, upcast_to_fp32
from ..ops.fused_linear_loss import LossScale, fused_linear_loss, get_chunk_size
from ..ops.softmax import compute_softmax_and_log_partition
from ..ops.topk import argmax_rows
from .rdrop import compute_logit_difference, compute_symmetric_kl_and_grad


class CrossEntropyOutput(NamedTuple):
    """The loss, and the sums over tokens that are logged, which have no gradient."""

    loss: Tensor
    smoothed_loss: Tensor
    nll_loss: Tensor
    num_correct: Tensor
    num_tokens: Tensor


def get_smoothing_weights(smoothing: float, vocab_size: int) -> tuple[float, float]:
    """Return `nll_weight` and `smoothing_weight` of `compute_label_smoothed_loss`."""
    smoothing_weight = smoothing / (vocab_size - 1)
    return 1 - smoothing - smoothing_weight, smoothing_weight


def compute_label_smoothed_loss(
    nll: Tensor, log_prob_sum: Tensor, smoothing: float, vocab_size: int
) -> Tensor:
    """Return fairseq's loss for each token, from -log p_target and sum_v log p_v."""
    nll_weight, smoothing_weight = get_smoothing_weights(smoothing, vocab_size)
    return nll_weight * nll - smoothing_weight * log_prob_sum


def sum_token_statistics(
    loss: Tensor,
    smoothed_loss: Tensor,
    nll: Tensor,
    is_correct: Tensor | None,
    valid_token_mask: Tensor | None,
) -> Tensor:
    """Sum (num_tokens,) tensors over the valid tokens, in the order of CrossEntropyOutput."""
    is_correct = torch.zeros_like(nll) if is_correct is None else is_correct
    terms = torch.stack([loss, smoothed_loss, nll, is_correct, torch.ones_like(nll)])
    return (terms if valid_token_mask is None else terms * valid_token_mask).sum(1)


def fused_linear_cross_entropy(
    features: Tensor,
    weight: Tensor,
    target: Tensor,
    smoothing: float,
    *,
    valid_token_mask: Tensor | None = None,
    rdrop_weight: float = 0.0,
    loss_scale: LossScale = 1.0,
    count_correct: bool = False,
    chunk_size: int | None = None,
) -> CrossEntropyOutput:
    """Return fairseq's label-smoothed loss of the logits `features @ weight.T`.

    `target` and `valid_token_mask` are (num_tokens,). With `rdrop_weight` a > 0, the two halves
    of the rows are two forward passes over the same tokens. The loss is then
    CE1 + CE2 + a/2 (KL(p1, p2) + KL(p2, p1)), and only the first pass is logged.
    """
    num_passes, kl_weight = 2 if rdrop_weight else 1, rdrop_weight / 2
    if rdrop_weight:  # so that a chunk contains both passes over its tokens
        features, target = _interleave_halves(features), _interleave_halves(target)
        if valid_token_mask is not None:
            valid_token_mask = _interleave_halves(valid_token_mask)
    vocab_size, dtype = len(weight), get_compute_dtype(weight)
    smoothing_weights = get_smoothing_weights(smoothing, vocab_size)
    with torch.no_grad():
        weight_sum = weight.to(dtype).sum(0, dtype=torch.promote_types(dtype, torch.float32))
        logit_sums = (features.to(dtype) * weight_sum).sum(1)

    def compute_chunk_loss(
        logits: Tensor, token_slice: slice, scale: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        chunk_target = target[token_slice, None]
        target_logits = logits.gather(1, chunk_target)[:, 0]
        is_correct = (
            (argmax_rows(logits) == chunk_target[:, 0])[::num_passes] if count_correct else None
        )
        log_partition, symmetric_kl = compute_log_partition_and_grad(
            logits, chunk_target, *smoothing_weights, kl_weight, scale
        )
        nll = log_partition - target_logits
        log_prob_sum = logit_sums[token_slice] - vocab_size * log_partition
        loss = smoothed_loss = compute_label_smoothed_loss(nll, log_prob_sum, smoothing, vocab_size)
        if symmetric_kl is not None:
            loss = smoothed_loss.view(-1, 2).sum(1) + kl_weight * symmetric_kl
        mask = None if valid_token_mask is None else valid_token_mask[token_slice][::num_passes]
        first_pass = smoothed_loss[::num_passes], nll[::num_passes]
        return sum_token_statistics(loss, *first_pass, is_correct, mask), logits

    chunk_size = (chunk_size or get_chunk_size(weight)) // num_passes * num_passes
    loss, logging_sums = fused_linear_loss(
        features, weight, compute_chunk_loss, loss_scale, chunk_size, valid_token_mask
    )
    return CrossEntropyOutput(loss, *logging_sums)


def _interleave_halves(x: Tensor) -> Tensor:
    return x.unflatten(0, (2, -1)).transpose(0, 1).flatten(0, 1)


@maybe_compile
def compute_log_partition_and_grad(
    logits: Tensor,
    target: Tensor,
    nll_weight: float,
    smoothing_weight: float,
    kl_weight: float,
    loss_scale: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    """Return logsumexp(logits), and R-Drop's symmetric KL if `kl_weight` > 0.

    With a `loss_scale`, `logits` is overwritten with the scaled gradient of the loss.
    """
    fp32_logits = upcast_to_fp32(logits)
    logit_difference = compute_logit_difference(fp32_logits) if kl_weight else None
    p, log_partition = compute_softmax_and_log_partition(fp32_logits, in_place=True)
    symmetric_kl = None
    if logit_difference is not None:
        symmetric_kl, p = compute_symmetric_kl_and_grad(p, logit_difference, kl_weight)
    if loss_scale is not None:  # the gradient is p - smoothing_weight - nll_weight [v = target]
        if torch.compiler.is_compiling():  # a comparison fuses, where a scatter would not
            p = p - nll_weight * (torch.arange(p.size(1), device=p.device) == target)
        else:
            p.scatter_add_(1, target, p.new_full(target.shape, -nll_weight))
        logits.copy_(p.sub_(smoothing_weight).mul_(loss_scale))
    return log_partition, symmetric_kl
