"""The non-autoregressive decoder's input: source embeddings interpolated to the target length."""

import torch
from torch import Tensor

from ..ops.dtypes import disable_autocast
from .layout import PackedLayout

TEMPERATURE = 0.3


def soft_copy(
    embeddings: Tensor, source: PackedLayout, target: PackedLayout, num_repeats: int
) -> Tensor:
    """Return z_j = sum_i softmax_i(-(j Tx / Ty - i)^2 / 0.3) e(x_i): (num_target_tokens, dim).

    `embeddings` is e(x), (num_source_tokens, dim); i and j count non-padding tokens from 0.
    `target` has `num_repeats` consecutive sentences for each sentence of `source`.
    """
    device = embeddings.device
    lengths, mask, padded = (
        x if num_repeats == 1 else x.repeat_interleave(num_repeats, 0)
        for x in (source.lengths, source.left_aligned_mask, source.to_left_aligned(embeddings))
    )
    centres = torch.arange(target.seq_len, device=device) * (lengths / target.lengths)[:, None]
    distances = centres[..., None] - torch.arange(source.seq_len, device=device)
    scores = distances.square() / -TEMPERATURE  # (batch, tgt_len, src_len)
    weights = scores.masked_fill(~mask[:, None], -torch.inf).softmax(-1)
    with disable_autocast(device):
        interpolated = weights @ padded.float()
    return target.merge_heads(interpolated[:, None]).to(embeddings.dtype)
