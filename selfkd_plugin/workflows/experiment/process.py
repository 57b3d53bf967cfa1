"""The subprocess of an experiment job, its JSON record, and the command history."""

import json
import os
import platform
import shutil
import time
from datetime import datetime, timezone
from functools import cache
from importlib.metadata import distributions
from pathlib import Path

from ...io.atomic import atomic_directory, atomic_file, write_json
from ...io.typed_json import check_fields
from ...version import __version__
from ..fairseq_train import LoggedProcess
from .history import read_record
from .job import ExperimentJob
from .lengths import discard_run

_PACKAGES = (
    "torch",
    "fairseq",
    "fairseq-fixed",
    "numpy",
    "sacrebleu",
    "sentencepiece",
    "subword-nmt",
)
_JOB_RECORD_FIELDS = {"done": bool, "key": str, "device": str, "versions": dict[str, str]}
_RECORD_INTERVAL_SECONDS = 10


@cache
def get_package_versions() -> dict[str, str]:
    versions = {"selfkd_plugin": __version__, "python": platform.python_version()}
    for name in _PACKAGES:
        versions.update((name, package.version) for package in distributions(name=name))
    return versions


def append_command_history(out: Path, command: list[str], **extra_fields: object) -> None:
    """Append `command`, with the time and the package versions, to `out`/commands.jsonl."""
    now = datetime.now(timezone.utc).isoformat(timespec="seconds")
    entry = {"started": now, "cwd": os.getcwd(), "command": command, **extra_fields}
    line = json.dumps({**entry, "versions": get_package_versions()})
    history_path = out / "commands.jsonl"
    previous_lines = history_path.read_bytes() if history_path.exists() else b""
    with atomic_file(history_path) as temp_path:  # an in-place append could leave a partial line
        temp_path.write_bytes(previous_lines + f"{line}\n".encode())


def is_job_done(job: ExperimentJob) -> bool:
    record = read_record(job.record_path)
    if not record.get("done"):
        return False
    check_fields(job.record_path, record, _JOB_RECORD_FIELDS)
    return record["key"] == job.cache_key and all(path.exists() for path in job.outputs)


def read_device_seconds(job: ExperimentJob) -> float:
    """Return the core-seconds or GPU-seconds of `job`, including those of its `parent_job`."""
    return read_record(job.record_path, device_seconds=float).get("device_seconds", 0.0)


class JobProcess(LoggedProcess):
    """A running job, which keeps its record at `job.record_path` up to date."""

    def __init__(self, job: ExperimentJob, gpu: str | None, out: Path, lock_fds: list[int]) -> None:
        self.job, self.gpu = job, gpu
        self.is_extended = False  # whether the job has to run again, to a higher --max-update
        job.directory.mkdir(parents=True, exist_ok=True)
        if job.restarts:
            discard_run(job.directory)
            job.restarts = False
        if job.parent_job and not (job.directory / "checkpoints").exists():
            _copy_parent_state(job.parent_job, job)
        self._previous_seconds, self._start_time = read_device_seconds(job), time.monotonic()
        environment = {"OMP_NUM_THREADS": str(job.num_threads), "CUDA_VISIBLE_DEVICES": gpu or ""}
        append_command_history(out, job.command, environment=environment)
        self._write_record(done=False)
        # The child inherits the lock, so a rerun waits for any job that outlives this process.
        super().__init__(job.command, job.log_path, environment, lock_fds)

    def poll(self) -> int | None:
        status = super().poll()
        self.is_extended = status == 0 and self.job.extend_if_improving()
        if status is not None or time.monotonic() > self._record_time + _RECORD_INTERVAL_SECONDS:
            self._write_record(done=status == 0 and not self.is_extended)
        return status

    def _write_record(self, done: bool) -> None:
        self._record_time = time.monotonic()
        seconds = (self._record_time - self._start_time) * (1 if self.gpu else self.job.num_threads)
        record = {
            "done": done,
            "key": self.job.cache_key,
            "device": "GPU" if self.gpu else "core",
            "device_seconds": round(self._previous_seconds + seconds, 1),
            "command": self.job.command,
            "versions": get_package_versions(),
        }
        write_json(self.job.record_path, record)


def _copy_parent_state(parent_job: ExperimentJob, job: ExperimentJob) -> None:
    """Copy the log, device time and checkpoint of a shared warm-up to `job`.

    The checkpoint is copied last, because its directory marks the copy as complete.
    """
    shutil.copyfile(parent_job.log_path, job.log_path)
    write_json(job.record_path, {"device_seconds": read_device_seconds(parent_job)})
    with atomic_directory(job.directory / "checkpoints") as temp_path:
        shutil.copy(parent_job.directory / "checkpoints" / "checkpoint_last.pt", temp_path)
