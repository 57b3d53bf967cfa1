"""`selfkd average`."""

import os
import shutil

import pytest
import torch
from torch.testing import assert_close

import checkpoint_helpers
from commands import run_selfkd
from selfkd_plugin.checkpoint.files import read_checkpoint
from selfkd_plugin.errors import UserError
from selfkd_plugin.io.locks import lock_output
from selfkd_plugin.workflows.average import average


@pytest.fixture(scope="module")
def save_dir(cli_runner, tmp_path_factory):
    """Ten epochs of two updates, with a checkpoint inside each as well."""
    directory = tmp_path_factory.mktemp("save_dir")
    flags = "--batch-size 12 --max-epoch 10 --save-interval-updates 1 --lr 0.3 --store-ema"
    cli_runner.train(directory, f"{flags} --share-all-embeddings")
    return directory


def compute_mean(states):
    return {
        name: torch.stack([state[name] for state in states]).mean(0)
        for name in checkpoint_helpers.drop_unused_weights(states[0])
    }


def test_last_checkpoints_are_taken_in_numeric_order_and_decode(cli_runner, save_dir, tmp_path):
    stdout = run_selfkd("average", save_dir, "--last", 3, "--out", tmp_path / "mean.pt").stdout
    names = "checkpoint9.pt", "checkpoint_10_19.pt", "checkpoint10.pt"
    assert stdout.splitlines() == [str(save_dir / name) for name in names]
    result = read_checkpoint(tmp_path / "mean.pt")
    assert_close(
        checkpoint_helpers.drop_unused_weights(result["model"]),
        compute_mean([read_checkpoint(save_dir / name)["model"] for name in names]),
    )
    assert "last_optimizer_state" not in result
    assert len(checkpoint_helpers.parse_hypotheses(cli_runner.generate(tmp_path / "mean.pt"))) == 6


def test_run_ends_at_its_last_checkpoint(save_dir, tmp_path):
    directory = shutil.copytree(save_dir, tmp_path / "run")
    os.replace(directory / "checkpoint_5_9.pt", directory / "checkpoint_last.pt")
    selected_paths = average([directory], tmp_path / "mean.pt", last=2)
    assert [path.name for path in selected_paths] == ["checkpoint4.pt", "checkpoint_last.pt"]


def test_best_checkpoints_are_chosen_by_validation_and_counted_once(save_dir, tmp_path):
    numbered = [path for path in save_dir.iterdir() if path.stem[-1].isdigit()]
    numbered.sort(key=lambda path: read_checkpoint(path)["extra_state"]["val_loss"])
    selected_paths = average([save_dir], tmp_path / "mean.pt", best=3)
    assert set(selected_paths) == set(numbered[:3])
    assert selected_paths != average([save_dir], tmp_path / "mean.pt", last=3)


def test_ema_weights_can_be_averaged(save_dir, tmp_path):
    paths = average([save_dir], tmp_path / "mean.pt", ema=True)
    expected = compute_mean([read_checkpoint(path)["extra_state"]["ema"] for path in paths])
    assert len(paths) == 5
    assert_close(checkpoint_helpers.load_weights(tmp_path, "mean.pt"), expected)


def test_too_few_truncated_or_incompatible_files_are_reported(save_dir, tmp_path):
    paths = [shutil.copy(save_dir / f"checkpoint{epoch}.pt", tmp_path) for epoch in (9, 10)]
    out = tmp_path / "mean.pt"
    with pytest.raises(UserError, match=r"5 checkpoints.* has 2: checkpoint9.pt, checkpoint10.pt"):
        average([tmp_path], out)
    state = read_checkpoint(save_dir / "checkpoint10.pt")
    del state["model"]["decoder.layers.2.fc1.bias"]
    torch.save(state, paths[1])
    with pytest.raises(UserError, match=r"checkpoint10.pt and .* different models.*fc1.bias"):
        average(paths, out)
    os.truncate(paths[1], 5000)
    with pytest.raises(UserError, match=r"checkpoint10\.pt is truncated"):
        average([tmp_path], out, last=2)
    assert not out.exists()


@pytest.mark.parametrize("name", ["checkpoint_best.pt", "notes.txt"])
def test_only_an_earlier_average_is_replaced(save_dir, tmp_path, name):
    shutil.copy(save_dir / "checkpoint_best.pt", tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    before = (tmp_path / name).read_bytes()
    with pytest.raises(UserError, match="is not an earlier average"):
        average([save_dir], tmp_path / name)
    assert (tmp_path / name).read_bytes() == before


def test_unrelated_runs_are_rejected(cli_runner, save_dir, tmp_path):
    cli_runner.train(tmp_path, "--selfkd-alpha 0 --max-update 1 --share-all-embeddings --seed 2")
    paths = [directory / "checkpoint_last.pt" for directory in (save_dir, tmp_path)]
    with pytest.raises(UserError, match=r"--seed 2.* and .*--seed 1.* do not come from one run"):
        average(paths, tmp_path / "mean.pt")


def test_output_is_locked_and_cannot_be_an_input(save_dir, tmp_path):
    average([save_dir], out := tmp_path / "mean.pt")
    with pytest.raises(UserError, match="would replace the input"):
        average([out], out)
    with lock_output(out), pytest.raises(UserError, match="another process"):
        average([save_dir], out)
