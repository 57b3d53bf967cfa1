import os
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

from commands import REPO_ROOT

START_POOL = """
pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), processes.exit_with_parent)
pool.submit(int).result()
"""
START_SUBPROCESS = (
    "subprocess.Popen(['sleep', '600'], preexec_fn=processes.make_pdeathsig_preexec_fn())"
)
PARENT_SCRIPT = """
import multiprocessing, os, subprocess
from concurrent.futures import ProcessPoolExecutor
from selfkd_plugin import processes
{}
os.kill(os.getpid(), 9)
"""


@pytest.mark.parametrize("start", [START_POOL, START_SUBPROCESS], ids=["pool", "program"])
def test_child_exits_when_parent_is_killed(start):
    command = [sys.executable, "-c", PARENT_SCRIPT.format(start)]
    parent = subprocess.Popen(
        command, cwd=REPO_ROOT, stdout=subprocess.PIPE, start_new_session=True
    )
    try:
        parent.communicate(timeout=60)  # the pipe stays open while a child lives
    except subprocess.TimeoutExpired:
        with suppress(ProcessLookupError):
            os.killpg(parent.pid, signal.SIGKILL)
        raise
    assert parent.returncode == -signal.SIGKILL
