"""An invalid training command ends at start-up with a one-line error."""

import pytest

from commands import ADAM_FLAGS, USER_DIR_FLAG


@pytest.mark.parametrize(
    ("flags", "fragments"),
    [
        ("--max-update 6", ["never distil", "--max-update 6", "takes 6"]),
        ("--max-epoch 3 --update-freq 6,3", ["--max-epoch 3", "after 5 updates", "takes 6"]),
        ("--selfkd-alpha -1", ["--selfkd-alpha must be 0 or more"]),
        ("--selfkd-beta nan", ["--selfkd-beta must be 0 or more"]),
        ("--selfkd-encoder-layers 0,1", ["--selfkd-encoder-layers", "from 1 to 3"]),
        ("--selfkd-decoder-layers 2-4", ["--selfkd-decoder-layers", "from 1 to 3"]),
        ("--encoder-layers 1 --decoder-layers 1", ["no layer has a layer above it"]),
        ("--fp16", ["--precision fp32 contradicts --fp16"]),
        ("--bf16", ["use --precision bf16"]),
        (
            "--criterion label_smoothed_cross_entropy --selfkd-alpha 1",
            ["--selfkd-alpha needs --criterion selfkd_cross_entropy"],
        ),
    ],
)
def test_invalid_flag_is_rejected_before_any_output(cli_runner, tmp_path, flags, fragments):
    cli_runner.train(tmp_path, f"--max-update 9 {flags}", check=False).assert_user_error(*fragments)
    assert not list(tmp_path.iterdir())


def test_plugin_criterion_under_an_upstream_task_is_rejected(cli_runner, tmp_path):
    base = (
        f"{USER_DIR_FLAG} --arch selfkd_transformer --criterion selfkd_cross_entropy {ADAM_FLAGS}"
    )
    result = cli_runner.train(tmp_path, "--max-update 9", base, check=False)
    result.assert_user_error("use --task selfkd_translation")


def test_non_transformer_architecture_is_rejected(cli_runner, tmp_path):
    flags = (
        f"{USER_DIR_FLAG} --task selfkd_translation --arch lstm --criterion selfkd_cross_entropy"
    )
    flags += f" {ADAM_FLAGS} --max-update 9 --batch-size 4"
    cli_runner.start("train", flags, "--save-dir", tmp_path)(check=False).assert_user_error(
        "LSTMModel"
    )


OUT_OF_MEMORY_PRELUDE = """
import torch
def raise_out_of_memory(*args, **kwargs):
    raise torch.OutOfMemoryError("CUDA out of memory")
torch.Tensor.addcmul_ = raise_out_of_memory  # only distillation uses it
"""


def test_out_of_memory_in_distillation_is_reported_at_start_up(cli_runner, tmp_path):
    result = cli_runner.train(
        tmp_path, "--max-update 9", check=False, prelude=OUT_OF_MEMORY_PRELUDE
    )
    result.assert_user_error("does not fit in memory", "--max-tokens")
    cli_runner.train(tmp_path, "--max-update 2 --selfkd-alpha 0", prelude=OUT_OF_MEMORY_PRELUDE)


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--max-update 3 --selfkd-warmup-updates 50", "--max-update 3"),
        ("--warmup-updates 25 --patience 1 --lr 1e-9", "--patience 1"),
    ],
)
def test_run_that_ends_inside_the_warm_up_warns_once(cli_runner, tmp_path, flags, reason):
    output = cli_runner.train(tmp_path, flags).output
    (warning,) = (line for line in output.splitlines() if "no distillation in this run" in line)
    assert reason in warning
    assert "warm-up of 50" in warning


def test_run_one_update_past_the_warm_up_is_accepted(cli_runner, tmp_path):
    result = cli_runner.train(tmp_path, "--max-epoch 4 --update-freq 6,3")
    assert ["kd_weight" in log for log in result.get_log_records()] == [False] * 6 + [True]


FROZEN_EMBEDDINGS_PRELUDE = """
from fairseq.models.transformer import transformer_base as base
build_embedding = base.Embedding
base.Embedding = lambda *args: build_embedding(*args).requires_grad_(False)
"""


def test_upstream_activation_checkpointing_with_frozen_embeddings_is_rejected(cli_runner, tmp_path):
    flags = "--max-update 7 --checkpoint-activations"
    result = cli_runner.train(
        tmp_path, f"{flags} --arch transformer", check=False, prelude=FROZEN_EMBEDDINGS_PRELUDE
    )
    result.assert_user_error("frozen embeddings", "--arch selfkd_transformer")
    assert (
        len(cli_runner.train(tmp_path, flags, prelude=FROZEN_EMBEDDINGS_PRELUDE).get_log_records())
        == 7
    )
