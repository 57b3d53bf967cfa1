"""--aio-kd through fairseq's commands, and the export of its students."""

import shutil

import pytest
import torch
from torch.testing import assert_close

from checkpoint_helpers import load_last_checkpoint, load_weights_and_ema, parse_hypotheses
from factories import make_batch, make_pairs
from selfkd_plugin.checkpoint.pruning import extract_student, list_student_depths
from selfkd_plugin.cli.main import main
from selfkd_plugin.errors import UserError
from selfkd_plugin.inference.fairseq_engine import FairseqEngine
from selfkd_plugin.inference.options import EngineOptions
from selfkd_plugin.modules.layout import PackedLayout

# With the recommended recipe, self-distillation and the paper's block.
FLAGS = (
    "--aio-kd --aio-kd-first-stage-updates 4 --optimizer muon --both-directions-updates 2 "
    "--consistency-weight 2.5 --consistency-warmup-updates 2 --selfkd-warmup-updates 2 "
    "--normalize-residual --encoder-layers 4 --dropout 0.1 --store-ema --ema-decay 0.9 "
    "--max-update 7"
)


@pytest.fixture(scope="module")
def trained_run(cli_runner, tmp_path_factory):
    save_dir = tmp_path_factory.mktemp("aio")
    return save_dir, cli_runner.train(save_dir, f"{FLAGS} --save-interval-updates 3")


def test_run_resumes_exactly_across_the_stages_and_decodes(cli_runner, trained_run, tmp_path):
    save_dir, result = trained_run
    shutil.copy(save_dir / "checkpoint_1_3.pt", tmp_path / "checkpoint_last.pt")
    assert len(cli_runner.train(tmp_path, FLAGS).get_log_records()) == 4
    assert_close(load_weights_and_ema(tmp_path), load_weights_and_ema(save_dir), atol=0, rtol=0)
    assert {"aux_nll_loss", "kd_pearson"} <= result.get_log_records()[-1].keys()
    assert len(parse_hypotheses(cli_runner.generate(save_dir / "checkpoint_last.pt"))) == 6


def test_second_stage_starts_with_a_new_optimizer_state(trained_run):
    states = load_last_checkpoint(trained_run[0])["last_optimizer_state"]["state"].values()
    assert {state["step"] for state in states if "step" in state} == {7 - 4}


def test_students_of_a_base_model_are_those_of_the_paper():
    expected = {(e, k) for e in range(7) for k in range(7) if 2 <= k <= e}
    assert sorted(expected) == list_student_depths(6, 6, 2)


@torch.no_grad()
@pytest.mark.parametrize("ema", [False, True])
def test_exported_student_computes_the_logits_of_the_first_layers(
    trained_run, data_dir, tmp_path, ema
):
    path = trained_run[0] / "checkpoint_last.pt"
    flags = "--format fairseq --encoder-layers 3 --decoder-layers 2" + " --ema" * ema
    assert not main(
        ["export", str(data_dir), f"--path={path}", f"--out={tmp_path}", *flags.split()]
    )
    (whole,) = FairseqEngine(data_dir, [path], EngineOptions(cpu=True, ema=ema)).models
    (student,) = FairseqEngine(tmp_path, [tmp_path / "model.pt"], EngineOptions(cpu=True)).models
    assert (len(student.encoder.layers), len(student.decoder.layers)) == (3, 2)
    net_input = make_batch(make_pairs())["net_input"]
    layout = PackedLayout(net_input["prev_output_tokens"] != 1)
    encoder_output, _, _ = whole.encoder.encode(net_input["src_tokens"], depth=3)
    output = whole.decoder.decode(net_input["prev_output_tokens"], layout, encoder_output, depth=2)
    expected = whole.decoder.output_layer(output.features)
    assert_close(layout.pack(student(**net_input)[0]), expected)


@pytest.mark.parametrize(
    ("aio_kd", "depths", "message"),
    [
        (True, (2, None), r"--encoder-layers 2: a.pt has no student with 2 \+ 3 layers; it has 2"),
        (True, (None, 1), r"no student with 4 \+ 1 layers"),
        (True, (5, 2), r"no student with 5 \+ 2 layers"),
        (False, (None, 2), "--decoder-layers 2 needs a model trained with --aio-kd"),
    ],
)
def test_untrained_student_is_rejected(trained_run, aio_kd, depths, message):
    state = load_last_checkpoint(trained_run[0])
    state["cfg"]["task"]["aio_kd"] = aio_kd
    with pytest.raises(UserError, match=message):
        extract_student(state, "a.pt", *depths)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--aio-kd", "--aio-kd needs --aio-kd-first-stage-updates"),
        (f"{FLAGS} --gpu-path graphs", "--gpu-path graphs does not support --aio-kd"),
    ],
)
def test_invalid_command_is_rejected(cli_runner, tmp_path, flags, message):
    cli_runner.train(tmp_path, flags, check=False).assert_user_error(message)
