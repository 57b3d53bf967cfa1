"""Linear layers: one that is fast on small batches, and one with a weight for each head."""

from typing import Any

import torch
from torch import Tensor, nn

from ..ops.dtypes import get_compute_dtype
from ..ops.matmul import linear


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


class HeadLinear(nn.Module):
    """A separate linear layer for each head."""

    def __init__(self, num_heads: int, in_features: int, out_features: int) -> None:
        super().__init__()
        bound = (6 / (in_features + out_features)) ** 0.5
        self.weight = nn.Parameter(
            torch.empty(num_heads, in_features, out_features).uniform_(-bound, bound)
        )
        self.bias = nn.Parameter(torch.zeros(num_heads * out_features))

    def forward(self, x: Tensor) -> Tensor:
        """(num_tokens, num_heads * in_features) -> (num_tokens, num_heads * out_features)"""
        dtype = get_compute_dtype(self.weight)
        if not torch.is_grad_enabled():
            return _multiply_per_head(x.to(dtype), self.weight.to(dtype)).add_(self.bias)
        return _HeadLinearFunction.apply(x.to(dtype), self.weight.to(dtype), self.bias)


def _view_by_head(x: Tensor, num_heads: int) -> Tensor:
    """(num_tokens, num_heads * dim) -> (num_heads, num_tokens, dim), without a copy."""
    return x.view(len(x), num_heads, -1).transpose(0, 1)


def _multiply_per_head(x: Tensor, weight: Tensor) -> Tensor:
    output = x.new_empty(len(x), len(weight) * weight.size(2))
    torch.bmm(_view_by_head(x, len(weight)), weight, out=_view_by_head(output, len(weight)))
    return output


class _HeadLinearFunction(torch.autograd.Function):
    """The products read and write strided views, where autograd would copy to transpose."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _multiply_per_head(x, weight).add_(bias)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        (x, weight), grad_output = ctx.saved_tensors, grad_output.contiguous()
        grad_weight = torch.bmm(
            _view_by_head(x, len(weight)).mT, _view_by_head(grad_output, len(weight))
        )
        return _multiply_per_head(grad_output, weight.mT), grad_weight, grad_output.sum(0)
