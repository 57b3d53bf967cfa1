"""Memory settings for a process that computes on the CPU."""

import ctypes
import os
import platform
from functools import cache

M_TRIM_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX = -1, -4, -8
KERNEL_CACHE_VARIABLES = "ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"


@cache
def configure_cpu_allocator() -> None:
    """Configure glibc's malloc and oneDNN's caches. Call it before the first matrix product."""
    _reuse_freed_memory()
    # oneDNN builds a bf16 kernel for each shape, and shapes seldom outlive a step. The default of
    # 1,024 cached kernels fragments the heap, to three times its size.
    for name in KERNEL_CACHE_VARIABLES:
        os.environ.setdefault(name, "64")


def _reuse_freed_memory() -> None:
    """glibc returns large blocks to the kernel, which then zeroes them again at every CPU step."""
    is_configured_by_user = any(name.startswith("MALLOC_") for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not is_configured_by_user:
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, -1)
        libc.mallopt(M_ARENA_MAX, 1)  # the arenas of other threads would ignore both settings
