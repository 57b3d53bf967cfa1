"""--seer-forcing through fairseq's commands, and its training-only weights."""

import shutil

import pytest
from torch.testing import assert_close

from checkpoint_helpers import load_last_checkpoint, load_weights_and_ema, parse_hypotheses
from selfkd_plugin.checkpoint.files import read_checkpoint
from selfkd_plugin.workflows.average import average
from selfkd_plugin.workflows.export import export

# Five batches an epoch, so that one of two ranks ends each epoch on a dummy batch.
PLAIN_FLAGS = "--batch-size 5 --selfkd-warmup-updates 2 --store-ema --ema-decay 0.9 --ema-fp32"
FLAGS = f"{PLAIN_FLAGS} --seer-forcing"


@pytest.fixture(scope="module")
def trained_run(cli_runner, tmp_path_factory):
    save_dir = tmp_path_factory.mktemp("seer")
    flags = f"{FLAGS} --update-freq 2 --max-update 5 --save-interval-updates 2"
    return save_dir, cli_runner.train(save_dir, flags)


def load_all_weights(save_dir):
    seer_weights = load_last_checkpoint(save_dir)["extra_state"]["seer_decoder"]
    return *load_weights_and_ema(save_dir), seer_weights


def test_run_resumes_exactly(cli_runner, trained_run, tmp_path):
    shutil.copy(trained_run[0] / "checkpoint_1_2.pt", tmp_path / "checkpoint_last.pt")
    result = cli_runner.train(tmp_path, f"{FLAGS} --update-freq 2 --max-update 5")
    assert len(result.get_log_records()) == 3
    assert_close(load_all_weights(tmp_path), load_all_weights(trained_run[0]), atol=0, rtol=0)


def test_two_processes_equal_one(cli_runner, trained_run, tmp_path):
    result = cli_runner.train_distributed(tmp_path / "two", f"{FLAGS} --ddp-backend pytorch_ddp", 5)
    actual, expected = load_all_weights(tmp_path / "two"), load_all_weights(trained_run[0])
    assert_close(actual, expected, atol=2e-5, rtol=0)
    actual, expected = (
        [float(record["aux_nll_loss"]) for record in run.get_log_records()]
        for run in (result, trained_run[1])
    )
    assert actual == pytest.approx(expected, abs=2e-3)


def test_only_the_raw_checkpoint_has_a_seer_and_it_decodes(
    cli_runner, trained_run, data_dir, tmp_path
):
    path = trained_run[0] / "checkpoint_last.pt"
    assert len(parse_hypotheses(cli_runner.generate(path))) == 6
    average([trained_run[0]], tmp_path / "average.pt", last=2, ema=True)
    export(data_dir, path, tmp_path / "export")
    assert b"seer_decoder" in path.read_bytes()
    for output in tmp_path / "average.pt", tmp_path / "export/model.pt":
        assert b"seer_decoder" not in output.read_bytes()
        assert "decoder.layers.2.fc1.weight" in read_checkpoint(output)["model"]


def test_resume_without_the_flag_is_rejected(cli_runner, trained_run, tmp_path):
    shutil.copy(trained_run[0] / "checkpoint_last.pt", tmp_path)
    result = cli_runner.train(tmp_path, f"{PLAIN_FLAGS} --max-update 9", check=False)
    result.assert_user_error("without --seer-forcing", "--finetune-from-model")


def test_finetuning_a_plain_model_adds_a_seer(cli_runner, trained_run, tmp_path):
    average([trained_run[0]], tmp_path / "average.pt", last=1)
    flags = f"{FLAGS} --optimizer muon --finetune-from-model {tmp_path}/average.pt --max-update 1"
    cli_runner.train(tmp_path / "run", flags)
    state = load_last_checkpoint(tmp_path / "run")
    weights = state["model"] | state["extra_state"]["seer_decoder"]
    layer_matrices = [name for name in weights if ".layers." in name and weights[name].dim() == 2]
    muon_group, _ = state["last_optimizer_state"]["param_groups"]
    assert len(muon_group["params"]) == len(layer_matrices)
