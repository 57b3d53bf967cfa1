"""Results of the device check that hold for later runs: a pass or a numerical mismatch."""

import hashlib
import json
import os
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import torch

from ...io.atomic import write_json
from ...version import __version__
from .cases import CaseResult, CheckCase


def get_device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"CPU ({torch.backends.cpu.get_cpu_capability()})"


def get_cache_path(case: CheckCase) -> Path:
    key = [
        *(get_device_name(torch.device(case.device)), torch.__version__, __version__),
        *(case.job, case.precision, case.gpu_path, case.options, case.teacher_options),
    ]
    digest = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:32]
    cache_home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(cache_home) / "selfkd" / "device-check" / f"{digest}.json"


def load_cached_result(case: CheckCase) -> CaseResult | None:
    """Return None if the entry is missing, unreadable or corrupt."""
    try:
        entry = json.loads(get_cache_path(case).read_bytes())
        if entry["status"] == "pass":
            return CaseResult("pass", entry["detail"], float(entry["seconds"]))
        return CaseResult("mismatch", entry["detail"]) if entry["status"] == "mismatch" else None
    except (OSError, ValueError, LookupError, TypeError):
        return None


def cache_result(case: CheckCase, result: CaseResult) -> None:
    """Store a pass or a mismatch. Other results may not recur, and the cache may be read-only."""
    if result.status in ("pass", "mismatch"):
        path = get_cache_path(case)
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            write_json(path, asdict(result))
