"""`selfkd check-device`: training and decoding on this machine, against the fp32 CPU path."""

import platform
from collections.abc import Iterator
from importlib import metadata

import torch

from ..ops.dtypes import has_native_bf16
from ..training.device_check.cache import get_device_name
from ..training.device_check.cases import CaseResult, CheckCase, CheckKind, FlagValues
from ..training.device_check.runner import run_case
from ..version import __version__

BASE_MODEL: FlagValues = {"share_all_embeddings": True}
TINY_MODEL: FlagValues = {
    **BASE_MODEL,
    "encoder_embed_dim": 128,
    "encoder_ffn_embed_dim": 256,
    **{f"{stack}_layers": 4 for stack in ("encoder", "decoder")},
    **{f"{stack}_attention_heads": 4 for stack in ("encoder", "decoder")},
}
PAPER_DROPOUT: FlagValues = {"attention_dropout": 0.1, "activation_dropout": 0.1}
DECODING_JOBS: tuple[CheckKind, ...] = "beam search", "non-autoregressive decoding"


def select_device(cpu: bool) -> torch.device:
    return torch.device("cuda:0" if not cpu and torch.cuda.is_available() else "cpu")


def describe_environment(device: torch.device) -> dict[str, str]:
    """Return the hardware and the versions that a bug report needs."""
    distributions = metadata.packages_distributions().get("fairseq", [])
    return {
        "device": get_device_name(device),
        "model": "tiny" if device.type == "cpu" else "base",
        "selfkd_plugin": __version__,
        "fairseq": ", ".join(f"{name} {metadata.version(name)}" for name in distributions),
        "torch": torch.__version__,
        "CUDA": torch.version.cuda or "none",
        "Python": platform.python_version(),
        "platform": platform.platform(),
    }


def list_cases(device: torch.device) -> list[CheckCase]:
    """Return the cases for the precisions that `device` computes natively.

    The first precision trains with attention dropout, which selects another attention kernel.
    """
    is_gpu = device.type == "cuda"
    model = BASE_MODEL if is_gpu else TINY_MODEL
    precisions = [*["bf16"] * has_native_bf16(device), "fp16" if is_gpu else "fp32"]
    has_dropout_kernel = has_native_bf16(device) or not is_gpu
    cases = []
    for precision in precisions:
        has_dropout = has_dropout_kernel and precision == precisions[0]
        options = model | PAPER_DROPOUT if has_dropout else model
        for gpu_path in ("eager", "graphs", "compiled") if is_gpu else ("eager",):
            cases.append(
                CheckCase("training", str(device), precision, gpu_path, options, time_upstream=True)
            )
    for job in DECODING_JOBS:
        for precision in dict.fromkeys([precisions[0], "fp32"]):
            cases.append(CheckCase(job, str(device), precision, options=model, time_upstream=True))
    return cases


def check_device(device: torch.device) -> Iterator[tuple[CheckCase, CaseResult]]:
    """Run each case in a child process, and yield its result as soon as it is known."""
    for case in list_cases(device):
        yield case, run_case(case)
