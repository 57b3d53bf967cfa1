"""Recovery from a kill or a full disk, and rejection of unsafe or incompatible checkpoints."""

import os
import shutil

import pytest
import torch
from torch.testing import assert_close

import checkpoint_helpers
from selfkd_plugin.errors import UserError
from selfkd_plugin.inference.translator import Translator
from selfkd_plugin.workflows.average import average
from selfkd_plugin.workflows.distill import distill
from selfkd_plugin.workflows.export import export

FLAGS = "--selfkd-warmup-updates 4 --dropout 0.2 --max-epoch 3"

# Truncates the file `name` and sends SIGKILL during the second epoch's save.
KILL_PRELUDE = """
import os, shutil, signal, torch
def kill_during(write):
    def wrapper(source, destination):
        result = write(source, destination)
        path = str(getattr(destination, "name", destination)) if write is save else str(destination)
        written_paths.append(path)
        if {name!r} in path and any("checkpoint2" in x for x in written_paths):
            os.truncate(path, 1000)
            os.kill(os.getpid(), signal.SIGKILL)
        return result
    return wrapper
written_paths, save = [], torch.save
torch.save, shutil.copyfile = kill_during(torch.save), kill_during(shutil.copyfile)
"""

FULL_DISK_PRELUDE = """
import resource, signal
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (150_000, 150_000))
"""


@pytest.fixture(scope="module")
def uninterrupted(cli_runner, tmp_path_factory):
    save_dir = tmp_path_factory.mktemp("uninterrupted")
    cli_runner.train(save_dir, FLAGS)
    return save_dir


def assert_same_run(save_dir, uninterrupted, device):
    assert "checkpoint3.pt" in os.listdir(save_dir)
    assert sorted(os.listdir(save_dir)) == sorted(os.listdir(uninterrupted))
    for name in os.listdir(save_dir):
        actual, expected = (
            checkpoint_helpers.load_weights(directory, name)
            for directory in (save_dir, uninterrupted)
        )
        assert_close(actual, expected, atol=0 if device.type == "cpu" else 1e-3, rtol=0)


@pytest.mark.parametrize(
    ("name", "first_update"), [("checkpoint2", 7), ("checkpoint_best", 13), ("checkpoint_last", 13)]
)
def test_resume_after_a_kill_during_a_save_is_exact(
    cli_runner, uninterrupted, tmp_path, device, name, first_update
):
    assert (
        cli_runner.train(
            tmp_path, FLAGS, check=False, prelude=KILL_PRELUDE.format(name=name)
        ).returncode
        == -9
    )
    assert checkpoint_helpers.load_num_updates(tmp_path) == 6
    assert cli_runner.train(tmp_path, FLAGS).get_log_records()[0]["num_updates"] == str(
        first_update
    )
    assert_same_run(tmp_path, uninterrupted, device)


def test_full_disk_is_reported_and_resume_is_exact(cli_runner, uninterrupted, tmp_path, device):
    cli_runner.train(tmp_path, f"{FLAGS} --max-epoch 1")
    result = cli_runner.train(tmp_path, FLAGS, check=False, prelude=FULL_DISK_PRELUDE)
    assert result.returncode == 1
    assert "checkpoint2.pt: [Errno 27] File too large" in result.output.splitlines()[-1]
    assert cli_runner.train(tmp_path, FLAGS).get_log_records()[0]["num_updates"] == "7"
    assert_same_run(tmp_path, uninterrupted, device)


def test_truncated_last_checkpoint_is_replaced_by_the_newest_valid_one(
    cli_runner, uninterrupted, tmp_path, device
):
    for name in "checkpoint1.pt", "checkpoint2.pt", "checkpoint3.pt", "checkpoint_last.pt":
        shutil.copy(uninterrupted / name, tmp_path)
    for name in "checkpoint3.pt", "checkpoint_last.pt":
        os.truncate(tmp_path / name, 5000)
    assert cli_runner.train(tmp_path, FLAGS).get_log_records()[0]["num_updates"] == "13"
    assert_same_run(tmp_path, uninterrupted, device)


@pytest.mark.parametrize("restore_file", [shutil.copy, shutil.copy2, os.replace])
def test_manual_rollback_of_the_last_checkpoint_is_kept(
    cli_runner, uninterrupted, tmp_path, restore_file
):
    shutil.copytree(uninterrupted, tmp_path, dirs_exist_ok=True)
    restore_file(tmp_path / "checkpoint1.pt", tmp_path / "checkpoint_last.pt")
    assert cli_runner.train(tmp_path, FLAGS).get_log_records()[0]["num_updates"] == "7"


def test_swapped_dictionary_entries_are_rejected_by_name(cli_runner, uninterrupted, tmp_path):
    data = shutil.copytree(cli_runner.data_dir, tmp_path / "data")
    fragments = (
        "target dictionary",
        "entry 4",
        *checkpoint_helpers.swap_dictionary_entries(data / "dict.tgt.txt"),
    )
    checkpoint = uninterrupted / "checkpoint1.pt"
    cli_runner.generate(checkpoint, data=data, check=False).assert_user_error(*fragments)
    resumed = cli_runner.train(
        tmp_path, f"{FLAGS} --restore-file '{checkpoint}'", data=data, check=False
    )
    resumed.assert_user_error(*fragments)


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_checkpoint_that_pickles_a_callable_is_rejected_and_not_run(
    cli_runner, uninterrupted, tmp_path
):
    path, marker_path = tmp_path / "checkpoint_last.pt", tmp_path / "executed"
    torch.save(
        {**checkpoint_helpers.load_last_checkpoint(uninterrupted), "extra": Payload(marker_path)},
        path,
    )
    cli_runner.generate(path, check=False).assert_user_error(str(path), "mkdir")
    cli_runner.train(tmp_path, FLAGS, check=False).assert_user_error(str(path), "mkdir")
    with pytest.raises(UserError, match="mkdir"):
        average([path], tmp_path / "mean.pt")
    with pytest.raises(UserError, match="mkdir"):
        Translator(cli_runner.data_dir, path)
    for write in distill, export:
        with pytest.raises(UserError, match="mkdir"):
            write(cli_runner.data_dir, path, tmp_path / "out")
    student_flags = f"{FLAGS} --kd-method word --teacher-path '{path}'"
    cli_runner.train(tmp_path / "student", student_flags, check=False).assert_user_error(
        str(path), "mkdir"
    )
    assert not marker_path.exists()
