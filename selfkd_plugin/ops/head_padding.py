"""Gathers between packed and padded attention heads, whose backward passes are gathers too."""

from typing import Any

import torch
from torch import Tensor


class PadHeadsFunction(torch.autograd.Function):
    """Packed to padded order. Padding gets no gradient, so the backward pass is a gather too."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, pad_indices: Tensor, unpad_indices: Tensor) -> Tensor:
        ctx.unpad_indices = unpad_indices
        return x.index_select(0, pad_indices)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        return grad_output.index_select(0, ctx.unpad_indices), None, None


class UnpadHeadsFunction(torch.autograd.Function):
    """Padded to packed order. The backward pass is a gather, cheaper than autograd's index_add."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, pad_indices: Tensor, unpad_indices: Tensor, mask: Tensor | None
    ) -> Tensor:
        ctx.pad_indices, ctx.mask, ctx.shape = pad_indices, mask, x.shape
        return x.flatten(0, -2).index_select(0, unpad_indices)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        grad_input = grad_output.index_select(0, ctx.pad_indices).view(ctx.shape)
        if ctx.mask is not None:
            grad_input *= ctx.mask.to(grad_input.dtype)
        return grad_input, None, None, None
