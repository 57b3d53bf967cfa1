"""SIGTERM during training: finish the update, save, and exit with status 143."""

import logging
import multiprocessing
import signal
import threading
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from multiprocessing.util import Finalize
from types import SimpleNamespace

import torch
from fairseq import checkpoint_utils
from fairseq.data.iterators import EpochBatchIterator
from fairseq.distributed import utils as distributed_utils
from fairseq.file_io import PathManager
from fairseq.trainer import Trainer
from omegaconf import DictConfig

from ..compat.patching import override_attribute

logger = logging.getLogger(__name__)

EXIT_STATUS = 128 + signal.SIGTERM


class TerminationHandler:
    """Acts on SIGTERM just before a training step.

    By then the previous update's validation, saves and end of epoch have all run, so a resume
    repeats and skips nothing.
    """

    def __init__(self, trainer: Trainer, epoch_iterator: EpochBatchIterator) -> None:
        self.trainer, self.epoch_iterator = trainer, epoch_iterator
        self.saved_update_count: int = trainer.get_num_updates()
        self._is_signalled = False
        self._signal_scope = ExitStack()

    @contextmanager
    def activate(self) -> Iterator[None]:
        trainer = self.trainer
        with self._signal_scope:
            self._signal_scope.enter_context(_handle_sigterm(self._record_signal))
            trainer.train_step = partial(self._train_step, trainer.train_step)
            trainer.get_train_iterator = partial(self._get_iterator, trainer.get_train_iterator)
            yield

    def deactivate(self) -> None:
        self._signal_scope.close()

    def _record_signal(self) -> None:
        self._is_signalled = True

    def _get_iterator(
        self, get_iterator: Callable[..., EpochBatchIterator], *args: object, **kwargs: object
    ) -> EpochBatchIterator:
        self.epoch_iterator = get_iterator(*args, **kwargs)
        return self.epoch_iterator

    def _train_step(
        self,
        train_step: Callable[..., object],
        samples: list[object],
        *args: object,
        **kwargs: object,
    ) -> object:
        if self._is_any_rank_signalled():
            update_count = self.trainer.get_num_updates()
            self._save_last_checkpoint(unused_batch_count=len(samples))
            logger.warning(
                "stopped by SIGTERM after update %d; run the same command to resume", update_count
            )
            raise SystemExit(EXIT_STATUS)
        return train_step(samples, *args, **kwargs)

    def _is_any_rank_signalled(self) -> bool:
        """A single process needs no tensor, and so no synchronisation with its GPU."""
        if self.trainer.data_parallel_world_size == 1:
            return self._is_signalled
        count = torch.tensor(float(self._is_signalled), device=self.trainer.device)
        distributed_utils.all_reduce(count, self.trainer.data_parallel_process_group)
        return bool(count)

    def _save_last_checkpoint(self, unused_batch_count: int) -> None:
        """Write only checkpoint_last.pt, with the iterator rewound by `unused_batch_count`."""
        trainer, iterator = self.trainer, self.epoch_iterator
        if trainer.cfg.checkpoint.write_checkpoints_asynchronously:
            PathManager.async_close()
            trainer.cfg.checkpoint.write_checkpoints_asynchronously = False
            self.saved_update_count = -1  # such a save makes no copy named checkpoint_last.pt
        if trainer.get_num_updates() != self.saved_update_count:
            position = iterator.state_dict() | {
                "epoch": iterator.epoch,
                "iterations_in_epoch": iterator.iterations_in_epoch - unused_batch_count,
            }
            rewound = SimpleNamespace(
                epoch=iterator.epoch, end_of_epoch=lambda: False, state_dict=lambda: position
            )
            cfg = Namespace(**trainer.cfg.checkpoint)
            cfg.save_interval_updates, cfg.no_last_checkpoints = 0, False
            checkpoint_utils.save_checkpoint(cfg, trainer, rewound, None)
        if trainer.data_parallel_world_size > 1:
            torch.distributed.barrier()  # a launcher kills all ranks once one has exited


@contextmanager
def forward_sigterm_to_ranks(distributed_config: DictConfig) -> Iterator[None]:
    """Make a process that spawns the ranks pass SIGTERM on to them, and wait for their exit."""
    if distributed_config.distributed_init_method is None:
        distributed_utils.infer_init_method(distributed_config)
    if not distributed_config.distributed_init_method or distributed_config.distributed_no_spawn:
        yield
        return

    def forward_signal() -> None:
        if not (ranks := multiprocessing.active_children()):
            raise SystemExit(EXIT_STATUS)
        for rank in ranks:
            rank.terminate()

    try:
        with _handle_sigterm(forward_signal):
            yield
    except torch.multiprocessing.ProcessExitedException as error:
        if error.exit_code not in (EXIT_STATUS, -signal.SIGTERM):
            raise
        raise SystemExit(EXIT_STATUS) from None


@contextmanager
def shield_data_workers() -> Iterator[None]:
    """Make data-loader workers ignore SIGTERM.

    A scheduler signals every process of a job, and torch aborts the trainer when a worker dies.
    """
    original = EpochBatchIterator._get_iterator_for_epoch

    def get_iterator_for_epoch(*args: object, **kwargs: object) -> object:
        build_loader = partial(torch.utils.data.DataLoader, worker_init_fn=_ignore_sigterm)
        with override_attribute(torch.utils.data, "DataLoader", build_loader):
            return original(*args, **kwargs)

    Finalize(None, _kill_daemon_processes, exitpriority=0)
    with override_attribute(EpochBatchIterator, "_get_iterator_for_epoch", get_iterator_for_epoch):
        yield


def _ignore_sigterm(worker_id: int) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)


def _kill_daemon_processes() -> None:
    """At exit, multiprocessing would send the workers SIGTERM and wait for them indefinitely."""
    if workers := [child for child in multiprocessing.active_children() if child.daemon]:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # torch's handler reports dead workers
        for worker in workers:
            worker.kill()


@contextmanager
def _handle_sigterm(handler: Callable[[], None]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():  # which alone may set handlers
        yield
        return
    previous = signal.signal(signal.SIGTERM, lambda *_: handler())
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous or signal.SIG_DFL)
