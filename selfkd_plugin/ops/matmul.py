"""The matrix products of a linear layer, through the fastest library for the device and dtype."""

from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .cpu_features import has_fast_onednn_fp32, has_onednn, is_intel_cpu
from .dtypes import get_compute_dtype, has_native_bf16

# oneDNN compiles a kernel for each new shape. In a smaller product, that costs more than it saves.
MIN_ONEDNN_FLOPS = 2**25
_PREPACKED_ATTRIBUTE = "prepacked"


class KernelRanges(NamedTuple):
    """Where another kernel is faster than F.linear, whose MKL kernels are tuned for Intel CPUs."""

    transposed_row_counts: range  # weight @ x.T
    prepacked_row_counts: range  # oneDNN, on a weight that is already in its kernel's layout
    min_prepacked_size: int  # in elements of the weight


@cache
def get_kernel_ranges() -> KernelRanges:
    if is_intel_cpu():
        return KernelRanges(range(8, 48), range(2, 65), 2**19)
    return KernelRanges(range(2, 17), range(1, 257), 2**18)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return x @ weight.T + bias, in autocast's dtype."""
    if not x.is_cpu or x.dim() != 2 or torch.compiler.is_compiling():
        return F.linear(x, weight, bias)
    ranges = get_kernel_ranges()
    if len(x) in ranges.prepacked_row_counts and (prepacked := _get_prepacked(weight)) is not None:
        return _multiply(x.to(weight.dtype), prepacked, bias)
    if len(x) in ranges.transposed_row_counts:
        transposed = weight @ x.T if bias is None else torch.addmm(bias[:, None], weight, x.T)
        return transposed.T.contiguous()
    if _prefers_onednn(x, weight):
        return _OneDNNLinearFunction.apply(x, weight, bias)
    return F.linear(x, weight, bias)


def make_inference_weight(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `weight` in `dtype`, for products without gradients. It must not change afterwards.

    On a CPU, `linear` may then keep a second copy of it, in the layout of oneDNN's kernel.
    """
    result = weight.detach().to(dtype)
    if _can_prepack(result):
        setattr(result, _PREPACKED_ATTRIBUTE, None)
    return result


def _can_prepack(weight: Tensor) -> bool:
    if not (weight.is_cpu and weight.dim() == 2 and has_onednn("avx2")):
        return False
    is_native_bf16 = weight.dtype == torch.bfloat16 and has_native_bf16(weight.device)
    is_large = weight.numel() >= get_kernel_ranges().min_prepacked_size
    return is_large and (weight.dtype == torch.float32 or is_native_bf16)


def _get_prepacked(weight: Tensor) -> Tensor | None:
    """Return the reordered copy of a weight from `make_inference_weight`, made on first use."""
    if not hasattr(weight, _PREPACKED_ATTRIBUTE):
        return None
    if getattr(weight, _PREPACKED_ATTRIBUTE) is None:
        typical_row_count = 16
        prepacked = torch.ops.mkldnn._reorder_linear_weight(weight, typical_row_count)
        setattr(weight, _PREPACKED_ATTRIBUTE, prepacked)
    return getattr(weight, _PREPACKED_ATTRIBUTE)


def accumulate_weight_grad(grad_weight: Tensor, grad_output: Tensor, x: Tensor) -> None:
    """Add grad_output.T @ x to `grad_weight`, whose dtype may be wider than that of the others."""
    if grad_weight.dtype != x.dtype:
        grad_weight += grad_output.T @ x
    elif x.is_cpu and _prefers_onednn(x, grad_weight):
        grad_weight += _compute_weight_grad(grad_output, x)
    else:
        grad_weight.addmm_(grad_output.T, x)


def _prefers_onednn(x: Tensor, weight: Tensor) -> bool:
    """Whether this is an fp32 product for which torch would call a slower MKL kernel."""
    return (
        has_fast_onednn_fp32()
        and x.dtype == get_compute_dtype(weight) == torch.float32
        and 2 * len(x) * weight.numel() >= MIN_ONEDNN_FLOPS
    )


def _multiply(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return x @ weight.T + bias. `weight` may be transposed; a transposed `x` is copied."""
    bias = None if bias is None else bias.contiguous()  # the operator ignores its stride
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def _compute_weight_grad(grad_output: Tensor, x: Tensor) -> Tensor:
    """Return grad_output.T @ x, with a copy of only the narrower of the two."""
    grad_output, x = grad_output.contiguous(), x.contiguous()
    if grad_output.size(1) <= x.size(1):
        return _multiply(grad_output.T, x.T)
    return _multiply(x.T, grad_output.T).T


class _OneDNNLinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _multiply(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_x_grad, needs_weight_grad, needs_bias_grad = ctx.needs_input_grad
        return (
            _multiply(grad_output, weight.T) if needs_x_grad else None,
            _compute_weight_grad(grad_output, x) if needs_weight_grad else None,
            grad_output.sum(0) if needs_bias_grad else None,
        )
