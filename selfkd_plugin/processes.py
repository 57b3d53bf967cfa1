"""Terminate child processes with their parent, and count the available CPU cores."""

import ctypes
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable
from functools import partial
from threading import Thread

PR_SET_PDEATHSIG = 1


def make_pdeathsig_preexec_fn() -> Callable[[], int] | None:
    """Return a `preexec_fn` that sends the child SIGKILL when its parent dies; None off Linux."""
    if sys.platform != "linux":
        return None
    return partial(ctypes.CDLL(None).prctl, PR_SET_PDEATHSIG, int(signal.SIGKILL))


def exit_with_parent() -> None:
    """Exit when the parent process dies. As a pool's `initializer`, it prevents orphan workers."""

    def exit_when_parent_exits() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)

    Thread(target=exit_when_parent_exits, daemon=True).start()


def count_available_cores() -> int:
    """Return OMP_NUM_THREADS if it is set, and else the cores that this process may run on."""
    omp_num_threads = os.environ.get("OMP_NUM_THREADS", "")
    if omp_num_threads.isdecimal() and int(omp_num_threads):
        return int(omp_num_threads)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
