"""Dropout whose mask is cheap to sample on a CPU, fused with the residual addition."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from fairseq.modules import FairseqDropout
from torch import Tensor

NUM_LEVELS = 2**16


class Dropout(FairseqDropout):
    """On a CPU the rate is rounded to a multiple of 1 / 65,536, and the scale matches it."""

    @property
    def rate(self) -> float:
        """The dropout probability in the current mode."""
        return self.p if self.training or self.apply_during_inference else 0.0

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """Return dropout(x) + residual."""
        threshold = round(self.rate * NUM_LEVELS)
        if x.device.type == "cpu" and 0 < threshold < NUM_LEVELS:
            scale = NUM_LEVELS / (NUM_LEVELS - threshold)
            return _DropoutAddFunction.apply(x, residual, _draw_mask(x.shape, threshold), scale)
        if self.rate > 0:
            x = F.dropout(x, self.rate)
        return x if residual is None else residual + x


def _draw_mask(shape: torch.Size, threshold: int) -> Tensor:
    """Return a uint8 mask, 0 where 16 random bits are below `threshold`.

    `bernoulli_` is slower, since it samples a double for each element.
    """
    # The seed comes from torch, which fairseq reseeds before each update, so a resume is exact.
    generator = np.random.SFC64(int(torch.randint(2**62, ())))
    numel = shape.numel()
    bits = generator.random_raw((numel + 3) // 4).view(np.uint16)[:numel]
    return torch.from_numpy((bits >= threshold).view(np.uint8)).view(shape)


class _DropoutAddFunction(torch.autograd.Function):
    """residual + scale * mask * x, which saves one byte per element for the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, residual: Tensor | None, mask: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(mask)
        ctx.scale = scale
        if residual is None:
            return mask.to(x.dtype).mul_(x).mul_(scale)
        result = mask.to(torch.promote_types(x.dtype, residual.dtype))
        return torch.addcmul(residual, x, result, value=scale, out=result)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        (mask,) = ctx.saved_tensors
        grad_input = mask.to(grad_output.dtype)
        torch.addcmul(
            grad_output.new_zeros(()), grad_output, grad_input, value=ctx.scale, out=grad_input
        )
        return grad_input, grad_output if ctx.needs_input_grad[1] else None, None, None
