"""An output has one writer at a time."""

import errno
import fcntl
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event

import pytest

import selfkd_plugin
from selfkd_plugin.cli.main import main
from selfkd_plugin.errors import UserError
from selfkd_plugin.io import locks
from selfkd_plugin.io.locks import lock_output

# Both the holder and its forked child block until stdin is closed.
LOCK_HOLDER_SCRIPT = """
import os, sys
from selfkd_plugin.io.locks import lock_output
with lock_output(sys.argv[1]):
    if os.fork() == 0:
        print("locked", flush=True)
    sys.stdin.read()
"""


@pytest.fixture(params=["missing", "file", "directory"])
def output(request, tmp_path):
    path = tmp_path / "output"
    if request.param == "file":
        path.touch()
    elif request.param == "directory":
        path.mkdir()
    return path


def assert_locked(path):
    with pytest.raises(UserError, match="another process is writing"), lock_output(path):
        pass


def test_second_writer_is_rejected_until_the_first_is_killed(output, tmp_path):
    (alias := tmp_path / "alias").symlink_to(output)
    before = sorted(os.listdir(tmp_path))
    command, root = (
        [sys.executable, "-c", LOCK_HOLDER_SCRIPT, output],
        Path(selfkd_plugin.__file__).parents[1],
    )
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=root
    ) as holder:
        assert holder.stdout.readline() == b"locked\n"
        assert_locked(output)
        assert_locked(alias)
        holder.kill()
        holder.wait()
        with lock_output(output):  # The forked child is still running.
            assert_locked(output)
    assert sorted(os.listdir(tmp_path)) == before


def test_waiting_writer_holds_the_lock_after_the_first(output, monkeypatch):
    is_waiting, events = Event(), []
    monkeypatch.setattr(locks.logger, "info", lambda *_: is_waiting.set())

    def write_second():
        with lock_output(output, wait=True):
            events.append("second")
            assert_locked(output)

    with ThreadPoolExecutor() as pool, lock_output(output):
        future = pool.submit(write_second)
        assert is_waiting.wait(60)
        events.append("first")
    future.result()
    assert events == ["first", "second"]


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP])
def test_file_system_without_locks_only_logs_a_warning(output, monkeypatch, caplog, code):
    def fail_to_lock(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", fail_to_lock)
    with lock_output(output) as first, lock_output(output, wait=True) as second:
        assert first == second == []
    assert "cannot lock" in caplog.text


def test_device_is_not_locked():
    with lock_output(os.devnull) as first, lock_output(os.devnull) as second:
        assert first == second == []


@pytest.mark.parametrize(
    "command",
    [
        "report {out}",
        "export {data} --path model.pt --format fairseq --encoder-layers 2 --out {out}",
        "rescore {data} --input {corpus}/valid.src {corpus}/valid.tgt --output {out}",
    ],
)
def test_lock_is_checked_before_any_model_is_read(data_dir, tmp_path, capsys, command):
    out = tmp_path / "out"
    if command.startswith("report"):
        out.mkdir()
        (out / "experiment.json").write_text("{}")
    paths = {"out": out, "data": data_dir, "corpus": data_dir.parent}
    with lock_output(out):
        assert main([argument.format(**paths) for argument in command.split()]) == 1
    assert f"another process is writing {out}" in capsys.readouterr().err


@pytest.mark.parametrize("command", ["prepare", "demo"])
def test_command_rejects_a_locked_output(data_dir, tmp_path, capsys, command):
    splits = (f"--{split}={data_dir.parent / split}" for split in ("train", "valid"))
    with lock_output(tmp_path / "out"):
        assert main([command, "-s=src", "-t=tgt", *splits, f"--out={tmp_path / 'out'}"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert f"another process is writing {tmp_path / 'out'}" in line
    assert not os.listdir(tmp_path)
