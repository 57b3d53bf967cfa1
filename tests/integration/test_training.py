"""End-to-end runs of fairseq-train and fairseq-generate."""

import math
import shutil
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from checkpoint_helpers import (
    drop_unused_weights,
    load_last_checkpoint,
    load_weights,
    load_weights_and_ema,
    parse_hypotheses,
)
from commands import ADAM_FLAGS, PLUGIN_MODEL_FLAGS, UPSTREAM_MODEL_FLAGS, USER_DIR_FLAG
from selfkd_plugin.checkpoint.files import get_ema_state_dict
from selfkd_plugin.models.transformer import ARCHITECTURES

NO_WARMUP = "--selfkd-warmup-updates 0"
EVAL_BLEU_FLAGS = (
    "--eval-bleu --best-checkpoint-metric bleu --maximize-best-checkpoint-metric "
    """--eval-bleu-args '{"beam": 2, "max_len_b": 8}' --eval-bleu-remove-bpe sentencepiece"""
)
REGULARIZATION_FLAGS = "--clip-norm 0.5 --weight-decay 0.1 --share-all-embeddings"
TOLERANCE = {"atol": 2e-5, "rtol": 0}


def assert_logs_close(actual_logs, expected_logs, update_count, keys, **tolerance):
    assert len(actual_logs) == len(expected_logs) == update_count
    for actual, expected in zip(actual_logs, expected_logs, strict=True):
        for key in keys:
            assert float(actual[key]) == pytest.approx(float(expected[key]), **tolerance), key


@pytest.fixture(scope="module")
def upstream_run(cli_runner, tmp_path_factory):
    save_dir = tmp_path_factory.mktemp("stock")
    flags = f"{REGULARIZATION_FLAGS} --max-update 8 --save-interval-updates 4"
    return save_dir, cli_runner.train(save_dir, flags, f"{UPSTREAM_MODEL_FLAGS} {ADAM_FLAGS}")


def test_alpha_zero_equals_upstream_training(cli_runner, upstream_run, tmp_path):
    result = cli_runner.train(tmp_path, f"{REGULARIZATION_FLAGS} --max-update 8 --selfkd-alpha 0")
    assert_close(
        load_weights(tmp_path),
        load_weights(upstream_run[0]),
        **TOLERANCE,
    )
    logs, upstream_logs = result.get_log_records(), upstream_run[1].get_log_records()
    assert_logs_close(logs, upstream_logs, 8, ("loss", "nll_loss", "gnorm", "wpb"), abs=2e-3)
    assert [log.keys() for log in logs] == [log.keys() for log in upstream_logs]


def test_validation_and_decoding_keep_the_last_batch(cli_runner, tmp_path):
    """fairseq itself would drop the last of these batches of four and two."""
    flags = "--required-batch-size-multiple 4 --batch-size 4"
    (valid,) = cli_runner.train(tmp_path, f"{flags} {NO_WARMUP} --max-update 1").get_log_records(
        "valid"
    )
    assert valid["valid_bsz"] == "3"
    for task in "translation", "selfkd_translation":
        result = cli_runner.generate(tmp_path / "checkpoint_last.pt", f"{flags} --task {task}")
        assert len(parse_hypotheses(result)) == 6


def test_user_dir_does_not_change_an_upstream_task(cli_runner, tmp_path):
    flags = f"{REGULARIZATION_FLAGS} --max-update 4 --dropout 0.2 --store-ema"
    for name, plugin in ("with", USER_DIR_FLAG), ("without", ""):
        cli_runner.train(tmp_path / name, flags, f"{plugin} {UPSTREAM_MODEL_FLAGS} {ADAM_FLAGS}")
    actual, expected = (
        load_weights_and_ema(tmp_path / "with"),
        load_weights_and_ema(tmp_path / "without"),
    )
    assert_close(actual, expected, atol=0, rtol=0)


@pytest.mark.parametrize("arch", ["selfkd_transformer", "transformer"])
def test_upstream_run_resumes_with_its_optimizer_and_schedule(
    cli_runner, upstream_run, tmp_path, arch
):
    shutil.copy(upstream_run[0] / "checkpoint_1_4.pt", tmp_path / "checkpoint_last.pt")
    flags = (
        f"{REGULARIZATION_FLAGS} --arch {arch} --max-update 8 --selfkd-warmup-updates 8 --store-ema"
    )
    result = cli_runner.train(tmp_path, flags)
    assert [log["num_updates"] for log in result.get_log_records()] == ["5", "6", "7", "8"]
    assert_close(
        load_weights(tmp_path),
        load_weights(upstream_run[0]),
        **TOLERANCE,
    )


@pytest.mark.parametrize(
    "flags",
    [
        "--attention-dropout 0.1 --store-ema --ema-decay 0.9 --ema-update-freq 3",
        "--encoder-layerdrop 0.3 --decoder-layerdrop 0.3 --update-freq 2 --num-workers 1",
        "--precision bf16",
    ],
)
def test_resume_is_exact_across_the_end_of_warmup(cli_runner, tmp_path, device, flags):
    flags += f" {REGULARIZATION_FLAGS} --dropout 0.2 --selfkd-warmup-updates 5"
    cli_runner.train(tmp_path / "uninterrupted", f"{flags} --max-update 8")
    for updates in 4, 8:
        cli_runner.train(tmp_path / "resumed", f"{flags} --max-update {updates}")
    expected, actual = (
        load_weights_and_ema(tmp_path / "uninterrupted"),
        load_weights_and_ema(tmp_path / "resumed"),
    )
    assert_close(actual, expected, atol=0 if device.type == "cpu" else 1e-3, rtol=0)


def test_distillation_starts_after_warmup_and_skips_validation(cli_runner, upstream_run, tmp_path):
    log_dir = tmp_path / "tensorboard"
    flags = f"{REGULARIZATION_FLAGS} --max-update 8 --tensorboard-logdir '{log_dir}'"
    result = cli_runner.train(tmp_path, flags, prelude=FLUSH_TENSORBOARD)
    assert ["kd_weight" in log for log in result.get_log_records()] == [False] * 6 + [True] * 2
    assert result.output.count("self-distillation is on") == 1
    assert "Warning" not in result.output
    weights_at_warmup_end = (load_weights(f, "checkpoint1.pt") for f in (tmp_path, upstream_run[0]))
    assert_close(*weights_at_warmup_end, **TOLERANCE)
    valid_logs = result.get_log_records("valid")
    assert [log["valid_num_updates"] for log in valid_logs] == ["6", "8"]
    assert not any("kd_" in key for log in valid_logs for key in log)
    events = b"".join(path.read_bytes() for path in log_dir.glob("train_inner/events*"))
    for key in b"kd_pearson", b"kd_rank", b"kd_weight", b"kd_grad", b"mt_grad", b"nll_loss":
        assert key in events


# A forked process runs no exit handlers, which is where fairseq closes its writers.
FLUSH_TENSORBOARD = """
from multiprocessing.util import Finalize
from fairseq.logging import progress_bar
Finalize(None, progress_bar._close_writers, exitpriority=100)
"""


@pytest.mark.parametrize(
    "limit",
    [
        "--max-update 8",
        "--max-epoch 2",
        "--patience 1 --lr 1e-9 --max-update 99",
        "--stop-time-hours 1e-6",
    ],
)
def test_finished_run_takes_no_further_update(cli_runner, tmp_path, limit):
    assert cli_runner.train(tmp_path, f"{NO_WARMUP} {limit}").get_log_records()
    before = (tmp_path / "checkpoint_last.pt").read_bytes()
    assert not cli_runner.train(tmp_path, f"{NO_WARMUP} {limit}").get_log_records()
    assert (tmp_path / "checkpoint_last.pt").read_bytes() == before


@pytest.mark.parametrize("arch", ["selfkd_transformer", "transformer"])
def test_eval_bleu_selects_a_best_checkpoint_that_decodes(cli_runner, tmp_path, arch):
    for updates in 3, 7:  # the first ends inside an epoch, so its meters are stored too
        result = cli_runner.train(
            tmp_path, f"--arch {arch} {NO_WARMUP} {EVAL_BLEU_FLAGS} --max-update {updates}"
        )
    assert "valid_best_bleu" in result.get_log_records("valid")[-1]
    generated = cli_runner.generate(tmp_path / "checkpoint_best.pt", "--scoring sacrebleu")
    assert len(parse_hypotheses(generated)) == 6
    assert "Generate test with beam=2: BLEU" in generated.output


HALF_PRECISION_FLAGS = f"{NO_WARMUP} --max-update 4 --fp16-init-scale 4"


@pytest.fixture(scope="module")
def fp32_logs(cli_runner, tmp_path_factory):
    return cli_runner.train(tmp_path_factory.mktemp("fp32"), HALF_PRECISION_FLAGS).get_log_records()


@pytest.mark.parametrize(
    "flags", ["--fp16 --store-ema", "--memory-efficient-fp16", "--amp", "--precision bf16"]
)
def test_half_precision_logs_are_close_to_fp32(cli_runner, fp32_logs, tmp_path, device, flags):
    if device.type == "cpu" and flags == "--amp":
        pytest.skip("--amp does nothing on a CPU; the next test simulates it")
    if device.type == "cpu":
        flags += " --fp16-no-flatten-grads"  # fairseq flattens them on a GPU only
    logs = cli_runner.train(
        tmp_path / "half", f"{HALF_PRECISION_FLAGS} --precision auto {flags}"
    ).get_log_records()
    assert_logs_close(logs, fp32_logs, 4, ("loss", "gnorm", "kd_pearson", "mt_grad"), rel=0.1)
    result = cli_runner.generate(tmp_path / "half" / "checkpoint_last.pt")
    assert len(parse_hypotheses(result)) == 6


AMP_ON_CPU = """
import functools, torch
torch.cuda.amp.autocast = functools.partial(torch.autocast, "cpu", torch.float16)
torch.cuda.amp.GradScaler = functools.partial(torch.amp.GradScaler, "cpu")
"""


def test_amp_scales_distillation_with_the_loss_and_backs_off(cli_runner, tmp_path):
    flags = f"--cpu {NO_WARMUP} --max-update 4 --selfkd-no-gradient-adaptation"
    expected_logs = cli_runner.train(tmp_path / "fp32", flags).get_log_records()
    flags += " --precision auto --amp --fp16-init-scale 65536 --amp-batch-retries 20"
    logs = cli_runner.train(tmp_path / "amp", flags, prelude=AMP_ON_CPU).get_log_records()
    assert 1 < float(logs[-1]["loss_scale"]) < 65536
    assert_logs_close(logs, expected_logs, 4, ("loss", "gnorm", "kd_grad", "mt_grad"), rel=0.02)


@pytest.mark.parametrize("use_fp16", [False, True])
def test_ema_applies_its_decay_to_tied_and_half_weights(cli_runner, tmp_path, use_fp16):
    flags = f"{NO_WARMUP} --share-all-embeddings --store-ema --ema-decay 0.999 --max-update 4"
    flags += " --precision auto --fp16 --fp16-no-flatten-grads --fp16-init-scale 4" * use_fp16
    cli_runner.train(tmp_path, f"{flags} --save-interval-updates 1 --disable-validation")
    steps = [load_weights(tmp_path, f"checkpoint_1_{k}.pt") for k in (1, 2, 3, 4)]
    expected = steps[0]
    for step in steps[1:]:
        expected = {name: torch.lerp(expected[name], step[name], 0.001) for name in step}
    actual = drop_unused_weights(get_ema_state_dict(load_last_checkpoint(tmp_path), ""))
    assert_close(actual, expected, atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    "arch", [name for name in ARCHITECTURES if "deep" in name or "big" in name]
)
def test_large_architectures_train_at_a_small_width(cli_runner, tmp_path, arch):
    depth = ARCHITECTURES[arch].get("encoder_layers", 6)
    flags = f"--arch {arch} --encoder-layers {depth} {NO_WARMUP} --max-update 2 --no-save"
    logs = cli_runner.train(tmp_path, flags).get_log_records()
    assert [0 < float(log["kd_grad"]) < math.inf for log in logs] == [True, True]


@pytest.mark.parametrize(
    ("task", "arch"),
    [
        ("custom_task", "custom_model"),
        ("custom_legacy_task", "bart_base"),
        ("custom_task", "bart_base"),
    ],
)
def test_custom_task_and_model_are_distilled(cli_runner, tmp_path, task, arch):
    user_dir = Path(__file__).parent / "user_plugin"
    base = PLUGIN_MODEL_FLAGS.replace(USER_DIR_FLAG, f"--user-dir '{user_dir}'")
    flags = f"--task {task} --arch {arch} --decoder-embed-dim 16 --max-update 3"
    result = cli_runner.train(
        tmp_path, f"{flags} --selfkd-warmup-updates 1", f"{base} {ADAM_FLAGS}"
    )
    has_kd_grad = [float(log.get("kd_grad", 0)) > 0 for log in result.get_log_records()]
    assert has_kd_grad == [False, True, True]
