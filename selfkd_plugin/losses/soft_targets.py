"""The building blocks of losses on a teacher's logits, fused with the output projection.

A distillation loss is a function of a KDBatch. It passes `KDBatch.compute_loss` a function of a
LogitsChunk, which autograd differentiates while that chunk's logits exist.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..ops.dtypes import get_compute_dtype, upcast_to_fp32
from ..ops.fused_linear_loss import MIN_CHUNK_SIZE, LossScale, fused_linear_loss, get_chunk_size
from ..ops.matmul import linear
from ..ops.topk import argmax_rows
from .cross_entropy import sum_token_statistics
from .logits_chunk import LogitsChunk


class LazyLogits(NamedTuple):
    """The logits `features @ weight.T`, which are computed only in chunks."""

    features: Tensor
    weight: Tensor

    def iter_logits(self) -> Iterator[Tensor]:
        """Yield the logits in chunks, with no gradient."""
        weight = self.weight.detach().to(get_compute_dtype(self.weight))
        for features in self.features.detach().split(get_chunk_size(weight)):
            yield linear(features.to(weight.dtype), weight)

    def argmax_tokens(self) -> Tensor:
        return torch.cat([argmax_rows(logits) for logits in self.iter_logits()])

    def gather_log_probs(self, tokens: Tensor) -> Tensor:
        """Return the log-probability of each of `tokens`: (num_tokens,) -> (num_tokens,)."""
        token_chunks = tokens[:, None].split(get_chunk_size(self.weight))
        chunks = zip(self.iter_logits(), token_chunks, strict=True)
        return torch.cat([upcast_to_fp32(x).log_softmax(-1).gather(1, y)[:, 0] for x, y in chunks])


def compute_ensemble_logits(members: Sequence[LazyLogits], token_slice: slice) -> Tensor:
    """Return logits for `token_slice` whose softmax is the mean of the members' probabilities.

    Their logsumexp is the mean of the members', so identical members give their own logits.
    """
    member_logits = (upcast_to_fp32(linear(x[token_slice], weight)) for x, weight in members)
    logits = next(member_logits)
    if len(members) == 1:
        return logits
    normalizer_sum = logits.logsumexp(-1, keepdim=True)
    log_prob_sum = logits - normalizer_sum
    for logits in member_logits:
        normalizer = logits.logsumexp(-1, keepdim=True)
        log_prob_sum = torch.logaddexp(log_prob_sum, logits - normalizer)
        normalizer_sum = normalizer_sum + normalizer
    return log_prob_sum + (normalizer_sum / len(members) - math.log(len(members)))


@dataclass
class KDBatch:
    """The inputs of a distillation loss. The criterion reads `logging_sums` afterwards."""

    student: LazyLogits
    teachers: Sequence[LazyLogits]  # several for an ensemble
    # Returns the student's and the teachers' logits when teacher-forced on tokens, (num_tokens,).
    run_both_decoders: Callable[[Tensor], tuple[LazyLogits, Sequence[LazyLogits]]]
    target: Tensor
    valid_token_mask: Tensor | None  # False at rows that pad to a static shape
    smoothing: float
    loss_scale: LossScale = 1.0
    count_correct: bool = False
    # The fields of CrossEntropyOutput after `loss`, for the pass teacher-forced on `target`.
    logging_sums: Tensor = field(init=False)

    def compute_loss(
        self, loss_fn: Callable[[LogitsChunk], Tensor], forced_tokens: Tensor | None = None
    ) -> Tensor:
        """Sum `loss_fn` over tokens, teacher-forced on `forced_tokens` or else on `target`."""
        student, teachers = self.student, self.teachers
        if forced_tokens is not None:
            student, teachers = self.run_both_decoders(forced_tokens)
        dtype = get_compute_dtype(student.weight)
        teachers = [LazyLogits(x.to(dtype), weight.to(dtype)) for x, weight in teachers]
        # Several tensors of a chunk's size exist at once.
        chunk_size = max(MIN_CHUNK_SIZE, get_chunk_size(student.weight) // 4)
        chunk_loss_fn = partial(self._compute_chunk_loss, loss_fn, teachers)
        loss, logging_sums = fused_linear_loss(
            *student, chunk_loss_fn, self.loss_scale, chunk_size, self.valid_token_mask
        )
        if forced_tokens is None:
            self.logging_sums = logging_sums
        return loss

    def _compute_chunk_loss(
        self,
        loss_fn: Callable[[LogitsChunk], Tensor],
        teachers: Sequence[LazyLogits],
        logits: Tensor,
        token_slice: slice,
        loss_scale: Tensor | None,
    ) -> tuple[Tensor, Tensor | None]:
        logits = upcast_to_fp32(logits)
        teacher_logits = compute_ensemble_logits(teachers, token_slice)
        target = self.target[token_slice]
        chunk = LogitsChunk(token_slice, logits, teacher_logits, target, self.smoothing)
        with torch.enable_grad():
            losses = loss_fn(chunk)
        is_correct = argmax_rows(logits) == target if self.count_correct else None
        mask = None if self.valid_token_mask is None else self.valid_token_mask[token_slice]
        sums = sum_token_statistics(losses, chunk.cross_entropy, chunk.nll, is_correct, mask)
        if loss_scale is None:
            return sums, None
        return sums, chunk.compute_grad(losses, loss_scale)
