"""Training on two processes, compared with one process and --update-freq 2."""

import pytest
import torch
from torch.testing import assert_close

import checkpoint_helpers

# Five batches an epoch, so that one rank ends each epoch on a dummy batch.
FLAGS = "--batch-size 5 --selfkd-warmup-updates 2 --store-ema --ema-decay 0.9"
EVAL_BLEU_FLAGS = """--eval-bleu --eval-bleu-args '{"beam": 1, "max_len_b": 8}'"""


@pytest.mark.parametrize(
    ("backend", "flags"),
    [
        ("legacy_ddp", "--share-all-embeddings"),
        ("pytorch_ddp", f"--selfkd-no-gradient-adaptation {EVAL_BLEU_FLAGS}"),
        ("pytorch_ddp --find-unused-parameters", "--share-decoder-input-output-embed"),
        ("pytorch_ddp --find-unused-parameters", "--arch transformer"),
    ],
)
def test_two_processes_with_a_resume_equal_one(cli_runner, tmp_path, backend, flags):
    flags = f"{FLAGS} {flags}"
    single_logs = cli_runner.train(
        tmp_path / "one", f"{flags} --update-freq 2 --max-update 7"
    ).get_log_records()
    distributed_logs = []
    for updates in 4, 7:
        distributed_logs += cli_runner.train_distributed(
            tmp_path / "two", f"{flags} --ddp-backend {backend}", updates
        ).get_log_records()
    expected, actual = (
        checkpoint_helpers.load_weights_and_ema(tmp_path / "one"),
        checkpoint_helpers.load_weights_and_ema(tmp_path / "two"),
    )
    assert_close(actual, expected, atol=2e-5, rtol=0)
    for step in 2, 6:  # the first has a dummy batch
        for key in "loss", "kd_pearson", "kd_weight", "kd_grad", "mt_grad":
            assert float(distributed_logs[step][key]) == pytest.approx(
                float(single_logs[step][key]), abs=2e-3
            ), key


def test_layerdrop_under_pytorch_ddp_resumes_exactly(cli_runner, tmp_path, device):
    flags = f"{FLAGS} --find-unused-parameters --encoder-layerdrop 0.5 --decoder-layerdrop 0.5"
    cli_runner.train_distributed(tmp_path / "uninterrupted", flags, 7)
    for updates in 4, 7:
        cli_runner.train_distributed(tmp_path / "resumed", flags, updates)
    actual, expected = (
        checkpoint_helpers.load_weights(tmp_path / "resumed"),
        checkpoint_helpers.load_weights(tmp_path / "uninterrupted"),
    )
    assert_close(actual, expected, atol=0 if device.type == "cpu" else 1e-3, rtol=0)


@pytest.fixture
def train_spawned(cli_runner, device, tmp_path):
    """fairseq's default launch, in which it starts one process for each GPU."""
    if device.type == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("NCCL needs two GPUs")
    flags = f"--distributed-world-size 2 --distributed-init-method 'file://{tmp_path}/rendezvous'"
    prelude = ""
    if device.type == "cpu":
        flags += " --distributed-backend gloo"
        prelude = "import torch; torch.cuda.device_count = lambda: 2"
    return lambda extra_flags, **options: cli_runner.train(
        tmp_path / "two", f"{flags} {extra_flags}", prelude=prelude, **options
    )


def test_spawned_processes_equal_one(cli_runner, train_spawned, tmp_path):
    train_spawned(f"{FLAGS} --max-update 4")
    cli_runner.train(tmp_path / "one", f"{FLAGS} --update-freq 2 --max-update 4")
    assert_close(
        checkpoint_helpers.load_weights(tmp_path / "two"),
        checkpoint_helpers.load_weights(tmp_path / "one"),
        atol=2e-5,
        rtol=0,
    )


def test_user_error_in_a_spawned_process_is_one_line(train_spawned):
    train_spawned("--max-update 4", check=False).assert_user_error("never distil")
