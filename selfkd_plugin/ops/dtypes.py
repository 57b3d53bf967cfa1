"""The dtypes of computation."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache

import torch
from torch import Tensor


def upcast_to_fp32(x: Tensor) -> Tensor:
    """Return `x` in fp32, or in its own dtype if that is wider."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _is_autocast_enabled(device: torch.device) -> bool:
    return device.type != "meta" and torch.is_autocast_enabled(device.type)


def get_compute_dtype(weight: Tensor) -> torch.dtype:
    """Return the dtype of matrix products with `weight`, which autocast may lower."""
    if _is_autocast_enabled(weight.device):
        return torch.get_autocast_dtype(weight.device.type)
    return weight.dtype


def disable_autocast(device: torch.device) -> AbstractContextManager[object]:
    """Return a context without autocast. `torch.autocast` itself rejects the meta device."""
    if _is_autocast_enabled(device):
        return torch.autocast(device.type, enabled=False)
    return nullcontext()


@cache
def has_native_bf16(device: torch.device) -> bool:
    """Whether bf16 products are native. Emulated ones are far slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    native = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return device.type == "cpu" and native and torch.ops.mkldnn._is_mkldnn_bf16_supported()
