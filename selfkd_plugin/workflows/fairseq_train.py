"""Launch `fairseq-train` or a `selfkd` command as a subprocess, and follow its log."""

import json
import os
import shlex
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path

from tqdm import tqdm

from ..errors import UserError
from ..processes import make_pdeathsig_preexec_fn

USER_DIR = Path(__file__).parent.parent
POLL_INTERVAL_SECONDS = 0.2
_PROGRAM_MODULES = {"fairseq-train": "fairseq_cli.train", "selfkd": USER_DIR.name}


def parse_log_line(line: str, tag: str) -> dict[str, float] | None:
    """Return the numeric fields of a line of fairseq's JSON log.

    Returns None if the line has another `tag`, is truncated or has no valid update count.
    """
    payload, stats = line.partition(f"| {tag} | ")[2], {}
    with suppress(ValueError, RecursionError):
        for name, value in json.loads(payload).items() if payload.startswith("{") else ():
            with suppress(ValueError, TypeError, OverflowError):
                stats[name] = float(value)  # most are strings, and a million updates is "1e+06"
    updates = stats.get("num_updates" if tag == "train_inner" else f"{tag}_num_updates", -1.0)
    return stats if updates >= 0 and updates.is_integer() else None


class LoggedProcess:
    """A subprocess that appends its output to `log_path`, and is killed if its parent dies.

    `command[0]` is "fairseq-train" or "selfkd"; either runs in the current interpreter's
    environment. `environment` is added to os.environ, and `pass_fds` stay open in the child.
    """

    def __init__(
        self,
        command: Sequence[str],
        log_path: Path,
        environment: Mapping[str, str] | None = None,
        pass_fds: Sequence[int] = (),
    ) -> None:
        self.log_path = log_path
        self.train_stats: dict[str, float] = {}  # the latest "train_inner" record
        self._last_line = ""
        import_paths = filter(None, [os.environ.get("PYTHONPATH"), str(USER_DIR.parent)])
        with log_path.open("ab") as log:
            self._log_offset = log.tell()
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-m", _PROGRAM_MODULES[command[0]], *command[1:]],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env={
                    **os.environ,
                    **(environment or {}),
                    "PYTHONPATH": os.pathsep.join(import_paths),
                },
                pass_fds=pass_fds,
                preexec_fn=make_pdeathsig_preexec_fn(),
            )

    @property
    def num_updates(self) -> int:
        """The update count of the latest log record, or 0 before the first."""
        return int(self.train_stats.get("num_updates", 0))

    def poll(self) -> int | None:
        """Parse the new complete log lines. Return the exit status, or None while running."""
        status = self._process.poll()
        with self.log_path.open("rb") as log:
            log.seek(self._log_offset)
            new_log_bytes = log.read()
        new_log_bytes = new_log_bytes[: new_log_bytes.rfind(b"\n") + 1]
        self._log_offset += len(new_log_bytes)
        for line in new_log_bytes.decode(errors="replace").splitlines():
            self._last_line = line.strip() or self._last_line
            self.train_stats = parse_log_line(line, "train_inner") or self.train_stats
        return status

    def describe_failure(self, name: str, status: int) -> str:
        """Return a one-line error message for the non-zero exit `status`."""
        cause = self._last_line if status > 0 else f"terminated by signal {-status}"
        return f"{name} failed: {cause} (see {self.log_path})"

    def close(self) -> None:
        """Kill the process if it is still running, and reap it."""
        self._process.kill()
        self._process.wait()


def run_fairseq_train(arguments: Sequence[str], max_update: int, log_path: Path) -> None:
    """Train until `max_update` with a progress bar. Raises UserError if fairseq-train fails.

    The command line and its output are appended to `log_path`.
    """
    command = ["fairseq-train", *arguments, "--user-dir", str(USER_DIR)]
    command += ["--max-update", str(max_update), "--log-format", "json", "--log-interval", "10"]
    with log_path.open("a", encoding="utf-8") as log:
        print(shlex.join(command), file=log)
    with (
        tqdm(total=max_update, desc="fairseq-train", unit=" updates", disable=None) as bar,
        closing(LoggedProcess(command, log_path)) as process,
    ):
        status = None
        while status is None:
            time.sleep(POLL_INTERVAL_SECONDS)
            status = process.poll()
            if process.train_stats:
                bar.set_postfix(loss=process.train_stats["loss"], refresh=False)
                bar.update(process.num_updates - bar.n)
    if status:
        raise UserError(process.describe_failure("fairseq-train", status))
