"""Attention over concatenated sequences, with no padding and no mask.

torch's public `varlen_attn` has no dropout and no fp32, so these are the kernels behind it and
behind `scaled_dot_product_attention`.
"""

import torch
from torch import Tensor

MAX_HEAD_DIM_WITH_DROPOUT = 192  # FlashAttention's limit on sm_86 and sm_89


def supports_attention_dropout(device: torch.device, dtype: torch.dtype, head_dim: int) -> bool:
    """Return whether `varlen_attention` accepts `dropout` > 0."""
    return (
        dtype in (torch.float16, torch.bfloat16)
        and head_dim <= MAX_HEAD_DIM_WITH_DROPOUT
        and (device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 0))
    )


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen: int,
    dropout: float,
    causal: bool,
) -> Tensor:
    """Attend within each sequence: 3 x (1, tokens, heads, head_dim) -> the shape of `q`.

    `cu_seqlens_*` are int32 offsets of shape (sequences + 1,). `max_seqlen` bounds both sides.
    """
    max_q, max_k = (torch.sym_min(max_seqlen, x.size(1)) for x in (q, k))
    sequences = cu_seqlens_q, cu_seqlens_k, max_q, max_k
    if dropout == 0:
        efficient_attention = torch.ops.aten._efficient_attention_forward
        return efficient_attention(q, k, v, None, *sequences, 0.0, int(causal), True)[0]
    # With offsets, the memory-efficient kernel draws different masks forward and backward.
    flash_attention = torch.ops.aten._flash_attention_forward
    inputs = q.squeeze(0), k.squeeze(0), v.squeeze(0)
    return flash_attention(*inputs, *sequences, dropout, causal, False)[0].unsqueeze(0)
