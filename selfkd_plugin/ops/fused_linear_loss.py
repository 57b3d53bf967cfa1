"""The output projection fused with a loss, in chunks of tokens, so that no full logits exist."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .dtypes import disable_autocast, get_compute_dtype, upcast_to_fp32
from .matmul import accumulate_weight_grad, linear

# (logits, token_slice, loss_scale) -> (sums, grad_logits). It may overwrite the chunk's `logits`.
# `sums` are sums over the chunk, the loss first. `grad_logits` is multiplied by `loss_scale`, which
# is None when no gradient is needed.
ChunkLossFn = Callable[[Tensor, slice, Tensor | None], tuple[Tensor, Tensor | None]]
LossScale = float | Tensor  # a tensor can change between two replays of a CUDA graph

MIN_CHUNK_SIZE = 256


def get_chunk_size(weight: Tensor) -> int:
    """Return the tokens per chunk: few enough for a CPU's cache, or many for few GPU launches."""
    vocab_size, dim = weight.shape
    return max(MIN_CHUNK_SIZE, dim if weight.device.type == "cpu" else 2**26 // vocab_size)


def fused_linear_loss(
    features: Tensor,
    weight: Tensor,
    chunk_loss_fn: ChunkLossFn,
    loss_scale: LossScale,
    chunk_size: int,
    valid_token_mask: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Return the loss of `features @ weight.T`, and the other sums, which have no gradient.

    features: (num_tokens, dim); weight: (vocab_size, dim). Rows where `valid_token_mask` is False
    give no gradient, and `chunk_loss_fn` must exclude them from its sums.

    The gradients are computed in the forward pass, while each chunk's logits exist. `loss_scale`
    is the factor by which the caller will multiply the loss: it keeps them in fp16's range, and
    does not change the result.
    """
    needs_grad = torch.is_grad_enabled() and (features.requires_grad or weight.requires_grad)
    scale = upcast_to_fp32(weight.new_ones(())) * loss_scale if needs_grad else None
    options = _FusedLossOptions(chunk_loss_fn, scale, chunk_size, get_compute_dtype(weight))
    if valid_token_mask is not None:
        features = features * valid_token_mask[:, None]
    with disable_autocast(features.device):
        return _FusedLinearLossFunction.apply(features, weight, options)


class _FusedLossOptions(NamedTuple):
    chunk_loss_fn: ChunkLossFn
    loss_scale: Tensor | None
    chunk_size: int
    compute_dtype: torch.dtype


class _FusedLinearLossFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, features: Tensor, weight: Tensor, options: _FusedLossOptions
    ) -> tuple[Tensor, Tensor]:
        chunk_loss_fn, ctx.loss_scale, chunk_size, dtype = options
        accumulation_dtype = torch.promote_types(dtype, torch.float32)
        x, w = features.to(dtype).contiguous(), weight.to(dtype)
        grad_x = grad_w = None
        if ctx.loss_scale is not None:
            grad_x = torch.empty_like(x)
            grad_w = torch.zeros_like(w, dtype=accumulation_dtype) if weight.requires_grad else None
        chunk_sums = []
        for start in range(0, max(len(x), 1), chunk_size):
            token_slice = slice(start, start + chunk_size)
            x_chunk = x[token_slice]
            sums, grad_logits = chunk_loss_fn(linear(x_chunk, w), token_slice, ctx.loss_scale)
            chunk_sums.append(sums)
            if grad_x is None or grad_logits is None:
                continue
            grad_logits = grad_logits.to(dtype)
            grad_x[token_slice] = linear(grad_logits, w.T)
            if grad_w is not None:
                accumulate_weight_grad(grad_w, grad_logits, x_chunk)
        ctx.save_for_backward(grad_x, grad_w)
        totals = torch.stack(chunk_sums).sum(0)
        loss, logging_sums = totals[0].clone(), totals[1:].clone()
        ctx.mark_non_differentiable(logging_sums)
        return loss, logging_sums

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        factor = grad_loss / ctx.loss_scale
        return *(None if grad is None else grad * factor for grad in ctx.saved_tensors), None
