"""Print the hardware, and the speed of a large matrix product on it, as JSON."""

import json
import platform
import re
import sys
import time
from pathlib import Path

import torch

from selfkd_plugin.training.precision import has_fast_bf16


def measure_matmul_gflops(device: torch.device, dtype: torch.dtype) -> float:
    """Return the best GFLOP/s of ten square products."""
    size = 8192 if device.type == "cuda" else 2048
    x = torch.randn(size, size, device=device, dtype=dtype)
    out, min_seconds = torch.empty_like(x), float("inf")
    for _ in range(10):
        start = time.perf_counter()
        torch.mm(x, x, out=out)[0, 0].item()
        min_seconds = min(min_seconds, time.perf_counter() - start)
    return 2 * size**3 / min_seconds / 1e9


def describe_cpu() -> str:
    cpuinfo_path = Path("/proc/cpuinfo")
    match = (
        re.search(r"model name\s*: (.+)", cpuinfo_path.read_text())
        if cpuinfo_path.exists()
        else None
    )
    name = match[1] if match else platform.processor()
    return f"{name}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"


if __name__ == "__main__":
    device = torch.device(sys.argv[1])
    gpu = torch.cuda.get_device_properties(device) if device.type == "cuda" else None
    bf16 = has_fast_bf16(device)
    machine_info = {
        "hardware": gpu.name if gpu else describe_cpu(),
        "gpu_gigabytes": gpu.total_memory / 2**30 if gpu else 0,
        "bf16": bf16,
        "gflops": round(measure_matmul_gflops(device, torch.bfloat16 if bf16 else torch.float32)),
        "torch": torch.__version__,
        "python": platform.python_version(),
    }
    print(json.dumps(machine_info))
