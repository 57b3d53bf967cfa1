"""SIGTERM saves after the current update, and the resume is exact."""

import signal

import pytest
from torch.testing import assert_close

import checkpoint_helpers
from selfkd_plugin.io.locks import lock_output

FLAGS = "--selfkd-warmup-updates 2 --dropout 0.2 --store-ema --max-update 8"

# Runs `action` during update number `update`.
DURING_UPDATE = """
import multiprocessing, os, signal
from fairseq.trainer import Trainer
multiprocessing.set_start_method("fork", force=True)  # as outside the fork server
original = Trainer.train_step
def train_step(trainer, *args, **kwargs):
    if trainer.get_num_updates() == {update} - 1:
        {action}
    return original(trainer, *args, **kwargs)
Trainer.train_step = train_step
"""
SIGNAL_ALL_PROCESSES = (
    "[os.kill(p.pid, signal.SIGTERM) for p in "
    "(*multiprocessing.active_children(), multiprocessing.current_process())]"
)

# A thread of the launcher signals it once its ranks have saved for the first time. The ranks are
# forked, which saves each the import of fairseq.
SIGNAL_LAUNCHER = """
import functools, os, signal, threading, time, torch
torch.multiprocessing.spawn = functools.partial(
    torch.multiprocessing.start_processes, start_method="fork"
)
torch.cuda.device_count = lambda: 2  # fairseq starts one rank for each GPU
torch.cuda.is_available = lambda: False  # a CUDA build would derive this from the count
def signal_after_first_save():
    while not os.path.exists({path!r}):
        time.sleep(0.01)
    os.kill(os.getpid(), signal.SIGTERM)
threading.Thread(target=signal_after_first_save, daemon=True).start()
"""


@pytest.fixture(scope="module")
def uninterrupted(cli_runner, tmp_path_factory):
    save_dir = tmp_path_factory.mktemp("uninterrupted")
    cli_runner.train(save_dir, FLAGS)
    return save_dir


def test_resume_after_sigterm_is_exact(cli_runner, uninterrupted, tmp_path, device):
    for update in 5, 6, 7:  # before an epoch's last batch, at its end, and after its first
        prelude = DURING_UPDATE.format(update=update, action=SIGNAL_ALL_PROCESSES)
        result = cli_runner.train(
            tmp_path, f"{FLAGS} --num-workers 1", check=False, prelude=prelude
        )
        assert result.returncode == 128 + signal.SIGTERM, result.output[-1500:]
        assert "Traceback" not in result.output
        assert checkpoint_helpers.load_num_updates(tmp_path) == update
    cli_runner.train(tmp_path, FLAGS)
    assert sorted(x.name for x in tmp_path.iterdir()) == sorted(
        x.name for x in uninterrupted.iterdir()
    )
    actual, expected = (
        checkpoint_helpers.load_weights_and_ema(tmp_path),
        checkpoint_helpers.load_weights_and_ema(uninterrupted),
    )
    assert_close(actual, expected, atol=0 if device.type == "cpu" else 1e-3, rtol=0)


def test_sigterm_on_one_rank_stops_all_ranks(cli_runner, tmp_path, device):
    action = "trainer.data_parallel_rank == 1 and os.kill(os.getpid(), signal.SIGTERM)"
    prelude = DURING_UPDATE.format(update=2, action=action)
    result = cli_runner.train_distributed(
        tmp_path / "resumed", FLAGS, 4, check=False, prelude=prelude
    )
    assert result.returncode == 128 + signal.SIGTERM
    assert checkpoint_helpers.load_num_updates(tmp_path / "resumed") == 2
    for name in "resumed", "uninterrupted":
        cli_runner.train_distributed(tmp_path / name, FLAGS, 5)
    actual, expected = (
        checkpoint_helpers.load_weights_and_ema(tmp_path / name)
        for name in ("resumed", "uninterrupted")
    )
    assert_close(actual, expected, atol=0 if device.type == "cpu" else 1e-3, rtol=0)


def test_launcher_forwards_sigterm_to_its_ranks(cli_runner, tmp_path, device):
    if device.type != "cpu":
        pytest.skip("the ranks use gloo on the CPU")
    flags = f"{FLAGS} --max-update 100000 --no-epoch-checkpoints --distributed-world-size 2"
    flags += f" --distributed-backend gloo --distributed-init-method 'file://{tmp_path}/rendezvous'"
    prelude = SIGNAL_LAUNCHER.format(path=str(tmp_path / "run" / "checkpoint_last.pt"))
    result = cli_runner.train(tmp_path / "run", flags, check=False, prelude=prelude)
    assert result.returncode == 128 + signal.SIGTERM
    assert "Traceback" not in result.output
    assert (
        f"SIGTERM after update {checkpoint_helpers.load_num_updates(tmp_path / 'run')};"
        in result.output
    )


def test_run_holds_the_lock_and_its_workers_do_not(cli_runner, tmp_path):
    action = (
        "from selfkd_plugin.io.locks import lock_output; import pytest; "
        f"pytest.raises(Exception, lock_output({str(tmp_path)!r}).__enter__).match('another'); "
        "os.kill(os.getpid(), signal.SIGKILL)"
    )
    prelude = DURING_UPDATE.format(update=2, action=action)
    result = cli_runner.train(tmp_path, f"{FLAGS} --num-workers 1", check=False, prelude=prelude)
    assert result.returncode == -signal.SIGKILL, result.output[-1500:]
    with lock_output(tmp_path) as descriptors:
        assert descriptors
