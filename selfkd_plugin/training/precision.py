"""--precision: bf16 arithmetic on fp32 weights, on hardware where it is faster."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache

import torch
from omegaconf import DictConfig

from ..errors import UserError
from ..ops.cpu_features import read_cpu_flags
from ..ops.dtypes import get_compute_dtype, has_native_bf16


@cache
def has_fast_bf16(device: torch.device) -> bool:
    """Return whether bf16 matrix products on `device` are faster than fp32 ones.

    Intel CPUs with AVX512-FP16 (Sapphire Rapids and later) rely on AMX for bf16. If a hypervisor
    or the kernel disables AMX, their AVX512-BF16 has about half the throughput of fp32.
    """
    if not has_native_bf16(device):
        return False
    if device.type != "cpu":
        return True
    relies_on_amx = {"GenuineIntel", "avx512_fp16"} <= read_cpu_flags()
    return not relies_on_amx or (torch.cpu._is_amx_tile_supported() and torch.cpu._init_amx())


def check_precision(cfg: DictConfig) -> None:
    if cfg.bf16:
        raise UserError("fairseq's --bf16 is for TPUs; use --precision bf16")
    if str(cfg.precision) != "auto" and (cfg.fp16 or cfg.amp):
        other_flag = "--fp16" if cfg.fp16 else "--amp"
        raise UserError(f"--precision {cfg.precision} contradicts {other_flag}; remove one of them")


def uses_bf16(cfg: DictConfig, device: torch.device) -> bool:
    if str(cfg.precision) == "auto":
        return not (cfg.fp16 or cfg.amp) and has_fast_bf16(device)
    return str(cfg.precision) == "bf16"


def get_autocast_context(cfg: DictConfig, model: torch.nn.Module) -> AbstractContextManager[object]:
    """Return the autocast context that `cfg.precision` selects for `model`."""
    weight = next(model.parameters())
    if weight.dtype == torch.float32 and uses_bf16(cfg, weight.device):
        return torch.autocast(weight.device.type, torch.bfloat16)
    return nullcontext()


def get_training_dtype(cfg: DictConfig, model: torch.nn.Module) -> torch.dtype:
    """Return the dtype in which a training step multiplies matrices."""
    with get_autocast_context(cfg, model):
        return torch.float16 if cfg.amp else get_compute_dtype(next(model.parameters()))
