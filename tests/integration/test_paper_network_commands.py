"""The paper's network through the commands: resuming, exporting, teaching and fine-tuning."""

import shlex

import fairseq
import pytest
import torch

from checkpoint_helpers import load_weights
from commands import ADAM_FLAGS, USER_DIR_FLAG
from selfkd_plugin import Translator
from selfkd_plugin.checkpoint.files import read_checkpoint, write_checkpoint
from selfkd_plugin.errors import UserError
from selfkd_plugin.export.formats import FORMATS
from selfkd_plugin.workflows.export import export
from selfkd_plugin.workflows.finetune.flags import build_model_flags
from selfkd_plugin.workflows.finetune.pretrained import PretrainedModel

NETWORK_FLAGS = "--normalize-residual --no-projection-bias --fan-in-init"
TRAINING_FLAGS = "--share-all-embeddings --selfkd-warmup-updates 0 --no-epoch-checkpoints"
NAT_FLAGS = (
    f"{USER_DIR_FLAG} --task hint_nat_translation --arch hint_nat --criterion hint_nat_loss "
    f"--precision fp32 --nat-preset tuned --max-update 1 {ADAM_FLAGS}"
)


@pytest.fixture(scope="module")
def checkpoint_path(cli_runner, tmp_path_factory):
    save_dir = tmp_path_factory.mktemp("paper network")
    result = cli_runner.train(save_dir, f"{NETWORK_FLAGS} {TRAINING_FLAGS} --max-update 12")
    assert all(float(record["kd_pearson"]) > 0 for record in result.get_log_records())
    return save_dir / "checkpoint_last.pt"


@pytest.fixture(scope="module")
def exported_path(data_dir, checkpoint_path, tmp_path_factory):
    return export(data_dir, checkpoint_path, tmp_path_factory.mktemp("export")) / "model.pt"


@pytest.mark.parametrize("flag", NETWORK_FLAGS.split())
def test_rerun_without_a_flag_is_rejected(cli_runner, checkpoint_path, flag):
    flags = f"{NETWORK_FLAGS.replace(flag, '')} {TRAINING_FLAGS} --max-update 12"
    cli_runner.train(checkpoint_path.parent, flags, check=False).assert_user_error(f"no {flag}")


@pytest.mark.parametrize("format", FORMATS)
def test_export_gives_the_checkpoints_scores(data_dir, checkpoint_path, tmp_path, format):
    export(data_dir, checkpoint_path, tmp_path, format)
    pairs = [(["▁Lo", "▁kano", "."], ["▁The", "▁dog", "."]), (["▁la"], ["▁a", "▁cat", "▁sees"])]
    actual, expected = (
        Translator(*paths, cpu=True, precision="fp32").engine.compute_log_probs(pairs)
        for paths in ([tmp_path], [data_dir, checkpoint_path])
    )
    assert actual == pytest.approx(expected, abs=1e-4)


def parse_hypotheses(result):
    """Return the scores and the texts in the output of fairseq-generate, each by sentence id."""
    rows = [line.split("\t") for line in result.output.splitlines() if line.startswith("H-")]
    return {row[0]: float(row[1]) for row in rows}, {row[0]: row[2] for row in rows}


@pytest.mark.skipif(fairseq.__version__ == "0.12.2", reason="it needs the plugin on this torch")
def test_stock_fairseq_decodes_the_export_as_the_plugin_does(
    cli_runner, checkpoint_path, exported_path
):
    stock_result = cli_runner.generate(exported_path, base="--required-batch-size-multiple 1")
    scores, texts = parse_hypotheses(cli_runner.generate(checkpoint_path, "--precision fp32"))
    assert len(texts) == 6
    assert parse_hypotheses(stock_result) == (pytest.approx(scores, abs=1e-4), texts)


def test_export_rejects_a_model_with_no_post_norm_equivalent(data_dir, checkpoint_path, tmp_path):
    state = read_checkpoint(checkpoint_path)
    state["cfg"]["model"].no_decoder_final_norm = True
    del state["model"]["decoder.layer_norm.weight"], state["model"]["decoder.layer_norm.bias"]
    write_checkpoint(state, tmp_path / "model.pt")
    with pytest.raises(UserError, match="--normalize-residual and --no-decoder-final-norm"):
        export(data_dir, tmp_path / "model.pt", tmp_path / "out")


def test_finetuning_flags_rebuild_a_pruned_model(cli_runner, data_dir, checkpoint_path, tmp_path):
    pretrained_model = PretrainedModel(data_dir, checkpoint_path)
    state, _ = pretrained_model.build_initial_state({"encoder": None, "decoder": 1})
    write_checkpoint(state, tmp_path / "initial.pt")
    flags = build_model_flags(state, "initial.pt")
    assert set(NETWORK_FLAGS.split()) <= set(flags)
    flags += ["--finetune-from-model", str(tmp_path / "initial.pt"), "--lr", "0", "--max-update=1"]
    cli_runner.train(tmp_path / "run", shlex.join(flags))
    torch.testing.assert_close(load_weights(tmp_path / "run"), state["model"], check_device=False)


def test_student_learns_the_same_from_the_model_and_from_its_export(
    cli_runner, checkpoint_path, exported_path, tmp_path
):
    for name, path in ("checkpoint", checkpoint_path), ("export", exported_path):
        flags = f"--kd-method word --teacher-path '{path}' --selfkd-alpha 0 --max-update 2"
        cli_runner.train(tmp_path / name, flags)
    weights = (load_weights(tmp_path / name) for name in ("checkpoint", "export"))
    torch.testing.assert_close(*weights, atol=1e-4, rtol=0)


def test_nat_student_copies_the_encoder_only_with_the_teachers_flags(
    cli_runner, checkpoint_path, tmp_path
):
    base = f"{NAT_FLAGS} --teacher-path '{checkpoint_path}' --lr 0"
    pre_norm_flags = "--encoder-normalize-before --no-projection-bias"
    cli_runner.train(tmp_path, pre_norm_flags, base, check=False).assert_user_error(
        "--normalize-residual"
    )
    cli_runner.train(tmp_path, NETWORK_FLAGS, base)
    key = "encoder.layers.2.fc2.weight"
    assert torch.equal(load_weights(tmp_path)[key], load_weights(checkpoint_path.parent)[key])
