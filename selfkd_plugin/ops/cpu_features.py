"""Which kernels are fast on this CPU."""

from functools import cache
from pathlib import Path

import torch

CPU_INFO_PATH = Path("/proc/cpuinfo")


def read_cpu_flags() -> set[str]:
    """Return the words of CPU_INFO_PATH, which include the vendor and the instruction sets."""
    return set(CPU_INFO_PATH.read_text().split()) if CPU_INFO_PATH.exists() else set()


@cache
def is_intel_cpu() -> bool:
    return "GenuineIntel" in read_cpu_flags()


@cache
def has_onednn(instruction_set: str) -> bool:
    """Whether torch has oneDNN, and the CPU has `instruction_set`, as CPU_INFO_PATH names it."""
    return torch.backends.mkldnn.is_available() and instruction_set in read_cpu_flags()


def has_fast_onednn_fp32() -> bool:
    """Whether oneDNN's fp32 products are faster than MKL's, which uses AVX-512 only on Intel."""
    return has_onednn("avx512f") and not is_intel_cpu()
