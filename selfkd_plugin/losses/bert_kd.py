"""Distillation from the stored top logits of a masked language model (Chen et al. 2020)."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ..ops.dtypes import upcast_to_fp32
from ..ops.fused_linear_loss import LossScale, fused_linear_loss, get_chunk_size
from ..ops.topk import argmax_rows
from .cross_entropy import (
    CrossEntropyOutput,
    compute_label_smoothed_loss,
    compute_log_partition_and_grad,
    get_smoothing_weights,
    sum_token_statistics,
)
from .soft_targets import LazyLogits


class TopLogits(NamedTuple):
    """A teacher's highest logits. Both shapes are (num_tokens, k)."""

    token_ids: Tensor
    logits: Tensor


@dataclass(frozen=True)
class BertKDSettings:
    """The hyperparameters of BERT-KD. The defaults are the authors'."""

    weight: float = 0.5
    temperature: float = 10.0


def bert_kd_loss(
    student: LazyLogits,
    teacher: TopLogits,
    target: Tensor,
    smoothing: float,
    settings: BertKDSettings,
    loss_scale: LossScale = 1.0,
    count_correct: bool = False,
) -> CrossEntropyOutput:
    """(1 - weight) CE - weight sum_k q_k log p_k, where q = softmax(top logits / temperature)."""
    vocab_size, label_weight = len(student.weight), 1 - settings.weight
    nll_weight, smoothing_weight = get_smoothing_weights(smoothing, vocab_size)

    def compute_chunk_loss(
        logits: Tensor, token_slice: slice, scale: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        chunk_target, token_ids = target[token_slice, None], teacher.token_ids[token_slice]
        fp32_logits = upcast_to_fp32(logits)
        q = (teacher.logits[token_slice].to(fp32_logits.dtype) / settings.temperature).softmax(1)
        target_logits, logit_sums = fp32_logits.gather(1, chunk_target)[:, 0], fp32_logits.sum(1)
        expected_logits = (q * fp32_logits.gather(1, token_ids)).sum(1)
        is_correct = argmax_rows(logits) == chunk_target[:, 0] if count_correct else None
        # The gradient is p minus a mixture of the smoothed target and q.
        label_weights = label_weight * nll_weight, label_weight * smoothing_weight
        log_partition, _ = compute_log_partition_and_grad(
            fp32_logits, chunk_target, *label_weights, 0.0, scale
        )
        if scale is not None:
            fp32_logits.scatter_add_(1, token_ids, q * (-settings.weight * scale))
        nll, log_prob_sum = log_partition - target_logits, logit_sums - vocab_size * log_partition
        cross_entropy = compute_label_smoothed_loss(nll, log_prob_sum, smoothing, vocab_size)
        loss = label_weight * cross_entropy + settings.weight * (log_partition - expected_logits)
        return sum_token_statistics(loss, cross_entropy, nll, is_correct, None), fp32_logits

    chunk_size = get_chunk_size(student.weight)
    loss, sums = fused_linear_loss(*student, compute_chunk_loss, loss_scale, chunk_size, None)
    return CrossEntropyOutput(loss, *sums)
