"""The output layer of a likelihood that sums over alignments, in chunks of decoder positions.

`columns` are the token ids that a sentence's alignments can emit. With q the posterior over
alignments, -log P = E_q[-log p] - H(q), and q is a constant in the gradient. So a dynamic
programme needs only the logits of `columns`, and the rest is a cross-entropy with soft targets.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops.dtypes import disable_autocast, upcast_to_fp32
from ..ops.fused_linear_loss import LossScale, fused_linear_loss, get_chunk_size
from ..ops.softmax import compute_softmax_and_log_partition
from .soft_targets import LazyLogits


class AlignmentPosteriors(NamedTuple):
    """The result of a forward-backward pass. It is all zeros for a pair with no alignment."""

    log_likelihood: Tensor  # (batch,): the logsumexp of the scores of all alignments
    emissions: Tensor  # (batch, positions, columns): its gradient with respect to the scores

    def compute_entropy(self, scores: Tensor) -> Tensor:
        """Return the batch's sum of log_likelihood - E_q[scores], for finite `scores`."""
        return (self.log_likelihood - (self.emissions * scores).sum((1, 2))).sum()


@torch.no_grad()
def compute_column_logits(features: Tensor, weight: Tensor, columns: Tensor) -> Tensor:
    """(batch, positions, dim) and (batch, columns) -> (batch, positions, columns), in fp32."""
    with disable_autocast(features.device):
        return upcast_to_fp32(features) @ upcast_to_fp32(F.embedding(columns, weight)).mT


def gather_column_scores(
    logits: LazyLogits, columns: Tensor, normalize: bool
) -> tuple[Tensor, Tensor]:
    """Return the scores of `columns`, (num_positions, columns), and where each is the argmax.

    The scores are log-probabilities if `normalize`, and else logits. They have no gradient.
    """
    scores, is_argmax = [], []
    column_chunks = columns.split(get_chunk_size(logits.weight))
    for chunk, chunk_columns in zip(logits.iter_logits(), column_chunks, strict=True):
        chunk = upcast_to_fp32(chunk)  # a CPU's amax is slow in bf16
        column_logits = chunk.gather(1, chunk_columns)
        is_argmax.append(column_logits == chunk.amax(1, keepdim=True))
        if normalize:
            column_logits = chunk.log_softmax(1).gather(1, chunk_columns)
        scores.append(column_logits)
    return torch.cat(scores), torch.cat(is_argmax)


def fused_linear_posterior_loss(
    logits: LazyLogits,
    columns: Tensor,
    posteriors: Tensor,
    smoothing: float = 0.0,
    loss_scale: LossScale = 1.0,
) -> tuple[Tensor, Tensor]:
    """Return the smoothed loss, and E_q[-log p] without a gradient.

    `columns` and `posteriors` are (num_positions, columns). The loss moves the fraction
    `smoothing` of each position's posterior mass to the uniform distribution.
    """
    vocab_size = len(logits.weight)

    def compute_chunk_loss(
        chunk: Tensor, token_slice: slice, scale: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        chunk, q = upcast_to_fp32(chunk), posteriors[token_slice]
        mass = q.sum(1)
        expected_logits = (q * chunk.gather(1, columns[token_slice])).sum(1)
        mean_logits = chunk.mean(1) if smoothing else 0.0
        p, log_partition = compute_softmax_and_log_partition(chunk, in_place=True)
        cross_entropy = (mass * log_partition - expected_logits).sum()
        uniform_loss = (mass * (log_partition - mean_logits)).sum()
        loss = (1 - smoothing) * cross_entropy + smoothing * uniform_loss
        sums = torch.stack([loss, cross_entropy])
        if scale is None:
            return sums, None
        if smoothing:
            p.sub_(smoothing / vocab_size)
        p.mul_(mass[:, None] * scale)
        return sums, p.scatter_add_(1, columns[token_slice], q * (scale * (smoothing - 1)))

    chunk_size = get_chunk_size(logits.weight)
    loss, sums = fused_linear_loss(*logits, compute_chunk_loss, loss_scale, chunk_size, None)
    return loss, sums[0]
