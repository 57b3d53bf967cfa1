"""Scaled dot-product attention on padded batches, with the fastest kernel for each device."""

from collections.abc import Callable
from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from .dtypes import upcast_to_fp32

# Up to this many keys, two batched matrix products are faster than torch's fused CPU kernel.
MAX_BMM_KEY_LENGTH = 256
# With this few queries, over all heads, the fused kernel's lower overhead is what counts.
MAX_FUSED_ROWS = 64
# torch's CPU softmax is scalar, and 8x slower, on a row shorter than one SIMD register.
SIMD_WIDTH = 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8
# cuDNN is excluded: it builds a plan for each new shape, and nearly every batch and step has one.
SDPA_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def padded_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    causal: bool,
    dropout_fn: Callable[[Tensor], Tensor],
    dropout_rate: float,
    need_scores: bool,
) -> tuple[Tensor, Tensor | None]:
    """Return the output, of the shape of `q`, and with `need_scores` the pre-softmax scores.

    q: (batch, heads, q_len, head_dim); k, v: (batch, heads, k_len, head_dim); `bias` and the
    scores broadcast to (batch, heads, q_len, k_len). The fused kernels apply `dropout_rate`
    themselves; the matrix products call `dropout_fn`, which must have that rate.
    """
    batch_size, num_heads, q_len, head_dim = q.shape
    k_len = k.size(2)
    has_few_rows = batch_size * num_heads * q_len <= MAX_FUSED_ROWS
    is_small_inference = has_few_rows and not (dropout_rate or q.requires_grad)
    if not need_scores and (not q.is_cpu or k_len > MAX_BMM_KEY_LENGTH or is_small_inference):
        mask = None if bias is None else bias.to(q.dtype)
        # The backend flags are global, so the threads that decode on a CPU must not set them.
        with nullcontext() if q.is_cpu else sdpa_kernel(SDPA_BACKENDS):
            return F.scaled_dot_product_attention(q, k, v, mask, dropout_rate, causal), None
    if causal:
        bias = q.new_full((q_len, k_len), -torch.inf).triu_(1)
    if k.is_cpu and k.dtype == torch.bfloat16:
        k = k.contiguous()  # oneDNN takes no slice, and bmm's own copy would transpose it
    scores = torch.bmm(q.flatten(0, 1), k.flatten(0, 1).mT)
    # Softmax over short rows is slow in bf16.
    scores = upcast_to_fp32(scores.view(batch_size, num_heads, q_len, k_len))
    scale = head_dim**-0.5
    scores = scores * scale if bias is None else torch.add(bias, scores, alpha=scale)
    weights = dropout_fn(_compute_softmax(scores))
    output = torch.bmm(weights.to(v.dtype).flatten(0, 1), v.flatten(0, 1))
    return output.view(batch_size, num_heads, q_len, head_dim), scores if need_scores else None


def _compute_softmax(scores: Tensor) -> Tensor:
    k_len = scores.size(-1)
    if scores.device.type != "cpu" or k_len >= SIMD_WIDTH:
        return scores.softmax(-1)
    return F.pad(scores, (0, SIMD_WIDTH - k_len), value=-torch.inf).softmax(-1)[..., :k_len]
