"""Runs one case in a child process, which isolates a crash, a hang or a damaged CUDA context."""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

from .cases import CaseResult, CheckCase

TIMEOUT_SECONDS = 300.0
LOG_TAIL_LINES = 30
# With fairseq imported first, the package registers its tasks and models.
WORKER_SOURCE = f"import fairseq; from {__package__}.worker import main; main()"


def run_case(case: CheckCase, timeout: float | None = None) -> CaseResult:
    """Return the result of `case`. No failure of the child process raises an exception."""
    try:
        with tempfile.TemporaryDirectory(prefix="selfkd-check-") as directory:
            return _run_worker(case, Path(directory), timeout or TIMEOUT_SECONDS)
    except OSError as error:
        return CaseResult("crash", f"cannot run the child process: {error}")


def _run_worker(case: CheckCase, directory: Path, timeout: float) -> CaseResult:
    (directory / "case.json").write_text(json.dumps(asdict(case)), "utf-8")
    # --user-dir may be the only reason why this package is importable.
    search_path = [str(Path(__file__).parents[3]), *map(os.path.abspath, sys.path)]
    log_path, result_path = directory / "log", directory / "result.json"
    with log_path.open("wb") as log:
        try:
            exit_status = subprocess.run(
                [sys.executable, "-c", WORKER_SOURCE],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=directory,
                env={**os.environ, "PYTHONPATH": os.pathsep.join(search_path)},
                timeout=timeout,
            ).returncode
        except subprocess.TimeoutExpired:
            exit_status = None
    log_tail = "\n".join(log_path.read_text("utf-8", "replace").splitlines()[-LOG_TAIL_LINES:])
    if exit_status is None:
        return CaseResult("timeout", f"no result after {timeout:g} seconds", log_tail=log_tail)
    if exit_status != 0 or not result_path.exists():
        return CaseResult("crash", f"exit status {exit_status}", log_tail=log_tail)
    return CaseResult(**json.loads(result_path.read_bytes()))
