"""The largest entries of rows as long as a vocabulary, faster than torch's own operators."""

from functools import cache

import torch
from torch import Tensor

from .dtypes import upcast_to_fp32

MAX_GROUP_SIZE = 64


def argmax_rows(rows: Tensor) -> Tensor:
    """Return the index of each row's first maximum: (num_rows, dim) -> (num_rows,)."""
    if not rows.is_cpu:
        return rows.argmax(1)
    # numpy's argmax uses SIMD instructions, and is ten times faster than torch's.
    return torch.from_numpy(upcast_to_fp32(rows.detach()).numpy().argmax(1))


def topk_rows(rows: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return the `k` largest values of each row, in descending order, and their indices."""
    if k == 1:
        indices = argmax_rows(rows)[:, None]
        return rows.gather(1, indices), indices
    values, _, indices = select_top_candidates(rows[:, None], rows.new_zeros(len(rows), 1), k)
    return values, indices


def select_top_candidates(
    log_probs: Tensor, beam_scores: Tensor, k: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the scores, beam indices and tokens of the top `k` of `beam_scores + log_probs`.

    (batch, beam, vocab_size), (batch, beam) -> 3 x (batch, k)

    amax is much faster than topk, so the vocabulary is split into groups. The first topk runs on
    the group maxima, and the second on the members of the top `k` groups, which hold the result.
    """
    vocab_size = log_probs.size(2)
    group_size = _choose_group_size(vocab_size, k)
    num_groups = vocab_size // group_size  # group g holds the tokens g, g + num_groups, ...
    maxima = log_probs.unflatten(2, (group_size, num_groups)).amax(2)
    top_groups = maxima.add_(beam_scores[..., None]).flatten(1).topk(k, sorted=False).indices
    beam_indices = top_groups // num_groups  # (batch, k)
    member_offsets = torch.arange(0, vocab_size, num_groups, device=log_probs.device)
    # (batch, k, group_size), into the flattened (beam, vocab_size)
    indices = (beam_indices * vocab_size + top_groups % num_groups)[..., None] + member_offsets
    scores = log_probs.flatten(1).gather(1, indices.flatten(1)).view_as(indices)
    scores, top_members = (
        scores.add_(beam_scores.gather(1, beam_indices)[..., None]).flatten(1).topk(k)
    )
    indices = indices.flatten(1).gather(1, top_members)
    return scores, indices // vocab_size, indices % vocab_size


@cache
def _choose_group_size(vocab_size: int, k: int) -> int:
    """Return the largest divisor of `vocab_size` that leaves at least `k` groups, or else 1."""
    divisors = (size for size in range(1, MAX_GROUP_SIZE + 1) if vocab_size % size == 0)
    return max(size for size in divisors if size == 1 or vocab_size // size >= k)
