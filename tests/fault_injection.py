"""Run a command until it is killed, or until a write fails as on a full disk.

Fault points are counted in file system events under the command's directory, so none falls in
imports.
"""

import multiprocessing
import os
import resource
import signal
import sys
import time
from dataclasses import dataclass
from importlib import import_module
from itertools import cycle, islice
from pathlib import Path
from threading import Timer
from types import SimpleNamespace

from commands import FORKSERVER, CommandResult, run_entry_point


@dataclass(frozen=True)
class FaultPoint:
    """Just before event `event_index`, or when the file that it opens reaches `size` bytes."""

    event_index: int
    size: int | None = None
    seconds: float | None = None  # a timer from the first event, if it expires sooner
    full_disk: bool = False  # fail the write instead of killing the process


@dataclass
class Timeline:
    """The file system events of a run without faults."""

    num_events: int
    files: dict[int, tuple[str, int]]  # event index -> (path, final size) of the opened file
    seconds: float

    def sample_kill_points(self, count, rng, path_fragment):
        """Return `count` fault points, alternating: during a write, between events, on a timer."""
        last_index = self.num_events - 1
        candidates = (
            self.sample_write_points(count, rng, path_fragment),
            [
                FaultPoint(index)
                for index in rng.sample(range(1, last_index + 1), min(count, last_index))
            ],
            [FaultPoint(last_index, seconds=rng.uniform(0, self.seconds)) for _ in range(count)],
        )
        return [
            candidate_list.pop(0)
            for candidate_list in islice(cycle(candidates), count)
            if candidate_list
        ]

    def sample_write_points(self, count, rng, path_fragment, full_disk=False):
        """Return fault points in distinct files, weighted by size.

        The path of the first file contains `path_fragment`.
        """
        order = sorted(self.files, key=lambda index: rng.expovariate(self.files[index][1] ** 0.5))
        first_index = next(index for index in order if path_fragment in self.files[index][0])
        order.sort(key=lambda index: index != first_index)
        # Avoid the last 10%: a file that contains timings can be shorter in another run.
        sizes = {index: rng.randint(0, self.files[index][1] * 9 // 10) for index in order[:count]}
        return [FaultPoint(index, size, full_disk=full_disk) for index, size in sizes.items()]


class FaultInjectedCommand:
    """`python -m MODULE ARGUMENTS`, which writes only under `directory`."""

    def __init__(self, module, arguments, directory, prelude=""):
        self.module, self.arguments = module, [str(argument) for argument in arguments]
        self.directory, self.prelude = directory, prelude
        # A pipe, since a full disk is simulated by a limit on the size of every file.
        self.output, self.event_log = directory.with_name("output"), directory.with_name("events")
        os.mkfifo(self.output)

    def run(self, fault_point=None):
        """Run until `fault_point`, if any, and return when all child processes have exited."""
        self.event_log.write_text("")
        process = FORKSERVER.Process(target=self._run_in_child, args=(fault_point,))
        process.start()
        output = self.output.read_text()
        process.join()
        return CommandResult(process.exitcode, output)

    def record_timeline(self):
        """Run without faults, and return the Timeline."""
        result = self.run()
        assert result.returncode == 0, result.output[-1500:]
        records = [line.split("\t") for line in self.event_log.read_text().splitlines()]
        sizes = {str(file): file.stat().st_size for file in self.directory.rglob("*")}
        for event, path, size in records:
            if event == "size":
                sizes[path] = min(int(size), sizes.get(path, sys.maxsize))
        events = [record for record in records if record[0] != "size"]
        files = {
            index: (path, sizes[path])
            for index, (event, path, _) in enumerate(events)
            if event == "open" and sizes.get(path)
        }
        return Timeline(len(events), files, float(events[-1][2]) - float(events[0][2]))

    def _run_in_child(self, fault_point):
        sys.dont_write_bytecode = True  # a size limit would truncate it
        sys.stdout = self.output.open("w", buffering=1)  # open until the last fork has ended
        sys.addaudithook(_FaultInjectingHook(self.directory, self.event_log, fault_point))
        if self.arguments[0] == "experiment":
            launcher = import_module("selfkd_plugin.workflows.fairseq_train")
            launcher.subprocess = SimpleNamespace(Popen=_ForkedJob, DEVNULL=None)
        run_entry_point(self.module, self.arguments, self.output, self.prelude)


class _FaultInjectingHook:
    """An audit hook that counts the file system events of a process and its forks."""

    def __init__(self, directory, event_log, fault_point):
        self.directory, self.fault_point, self.root_pid = str(directory), fault_point, os.getpid()
        self.event_log = os.open(event_log, os.O_WRONLY | os.O_APPEND)
        self.num_events = multiprocessing.RawValue("i")

    def __call__(self, event, arguments):
        if event not in ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir"):
            return
        path = str(arguments[0])
        is_rmtree_entry = event in ("os.remove", "os.rmdir") and arguments[1] != -1
        creates = event != "open" or arguments[2] & os.O_CREAT
        if not (is_rmtree_entry or (path.startswith(self.directory) and creates)):
            return
        event_index, fault_point = self.num_events.value, self.fault_point
        self.num_events.value += 1
        if fault_point is None:
            self.record_event(event, Path(path))
        elif event_index == 0 and fault_point.seconds is not None:
            timer = Timer(fault_point.seconds, os.kill, (self.root_pid, signal.SIGKILL))
            timer.daemon = True
            timer.start()
        elif event_index == fault_point.event_index and fault_point.size is None:
            self.kill()
        elif event_index == fault_point.event_index:
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN if fault_point.full_disk else self.kill)
            resource.setrlimit(resource.RLIMIT_FSIZE, (fault_point.size, fault_point.size))

    def record_event(self, event, path):
        lines = [f"{event}\t{path}\t{time.monotonic()}\n"]
        if event == "os.rename":
            lines += [
                f"size\t{entry}\t{entry.stat().st_size}\n" for entry in (path, *path.glob("*"))
            ]
        os.write(self.event_log, "".join(lines).encode())

    def kill(self, *_):
        for pid in self.root_pid, os.getpid():
            os.kill(pid, signal.SIGKILL)


class _ForkedJob(multiprocessing.get_context("fork").Process):
    """Replaces the Popen of an experiment job with a fork, which keeps the imports and hook."""

    def __init__(self, command, stdout, preexec_fn, **_):
        super().__init__()
        _, _, _, module, *self.arguments = command
        self.module = module.replace("selfkd_plugin", "selfkd_plugin.__main__")
        self.log_fd, self.preexec_fn = stdout.fileno(), preexec_fn
        self.start()

    def run(self):
        if self.preexec_fn:
            self.preexec_fn()
        self.output, sys.stdout = sys.stdout, sys.stderr
        redirect = f"import os; os.dup2({self.log_fd}, 1); os.dup2({self.log_fd}, 2)"
        run_entry_point(self.module, self.arguments, os.devnull, redirect)

    def poll(self):
        return self.exitcode

    def wait(self):
        self.join()
