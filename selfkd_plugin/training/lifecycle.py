"""The start, the saves and the end of a run. This module installs the trainer hooks.

fairseq-train calls `load_checkpoint` once before training and `save_checkpoint` at each save,
including the last. Both receive the trainer, so both are wrapped.
"""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any
from uuid import uuid4

import torch
from fairseq import checkpoint_utils
from fairseq.data.iterators import EpochBatchIterator
from fairseq.distributed import utils as distributed_utils
from fairseq.trainer import Trainer
from omegaconf import DictConfig

from ..checkpoint.repair import record_pending_save, repair_save_directory
from ..checkpoint.run_record import RunRecord
from ..checkpoint.seer_weights import separate_seer_weights
from ..checkpoint.state import CheckpointState
from ..compat.amp import fix_double_unscaling
from ..errors import UserError
from ..io.locks import lock_output
from . import completion
from .data_digest import compute_data_digest
from .hooks import TrainerHooks
from .restore import CheckpointRestorer
from .shards import check_shards
from .termination import TerminationHandler, forward_sigterm_to_ranks, shield_data_workers

logger = logging.getLogger(__name__)

_original_call_main = distributed_utils.call_main
_original_load_checkpoint = checkpoint_utils.load_checkpoint
_original_save_checkpoint = checkpoint_utils.save_checkpoint

# The lock and the signal handling of this process's run.
_run_resources = ExitStack()


@dataclass
class _ActiveRun:
    record: RunRecord
    termination: TerminationHandler


def install() -> None:
    distributed_utils.call_main = _call_main
    checkpoint_utils.load_checkpoint = _load_checkpoint
    checkpoint_utils.save_checkpoint = _save_checkpoint


def _call_main(cfg: DictConfig, *args: object, **kwargs: object) -> None:
    with _run_resources, forward_sigterm_to_ranks(cfg.distributed_training):
        _original_call_main(cfg, *args, **kwargs)


def _load_checkpoint(
    cfg: DictConfig, trainer: Trainer, **kwargs: object
) -> tuple[dict[str, Any] | None, EpochBatchIterator]:
    task = trainer.task
    task.training_split = trainer.cfg.dataset.train_subset
    _run_resources.close()
    # Unlike atexit, this also runs in a rank that torch has spawned.
    Finalize(None, _run_resources.close, exitpriority=0)
    _run_on_first_rank(trainer, lambda: _lock_and_repair_save_directory(cfg, trainer))
    if not isinstance(task, TrainerHooks):
        return _original_load_checkpoint(cfg, trainer, **kwargs)

    check_shards(task)
    task.on_before_load_checkpoint(trainer)
    _run_resources.enter_context(shield_data_workers())
    restorer = CheckpointRestorer(trainer)
    with restorer.intercept_loading():
        extra_state, epoch_iterator = _original_load_checkpoint(cfg, trainer, **kwargs)
    if not cfg.reset_meters:
        completion.get_early_stopping_state().update((extra_state or {}).get("patience", {}))

    # fairseq checks its limits only after a step, so a finished run would take one more.
    if reason := completion.get_stop_reason(trainer, epoch_iterator.next_epoch_idx):
        completion.check_finished_run(trainer, restorer.previous_run, reason)
        logger.info("this run has already finished (%s); nothing to train", reason)
        trainer.cfg.optimization.max_epoch = -1
        return extra_state, epoch_iterator

    completion.log_changed_settings(trainer, restorer.previous_run)
    fix_double_unscaling(trainer.optimizer)
    task.on_train_begin(trainer, epoch_iterator)
    data = getattr(trainer.cfg.task, "data", None)
    restorer.record.data_digest = compute_data_digest(data, trainer.cfg.dataset.train_subset)
    _extend_state_dict(trainer, restorer.record)
    termination = TerminationHandler(trainer, epoch_iterator)
    if not cfg.no_save:
        _run_resources.enter_context(termination.activate())
    trainer.selfkd_run = _ActiveRun(restorer.record, termination)
    return extra_state, epoch_iterator


def _save_checkpoint(
    cfg: DictConfig, trainer: Trainer, *args: object, **kwargs: object
) -> str | None:
    run: _ActiveRun | None = getattr(trainer, "selfkd_run", None)
    if run is None:
        return _original_save_checkpoint(cfg, trainer, *args, **kwargs)
    run.record.save_id = uuid4().hex
    with ExitStack() as stack:
        if trainer.is_data_parallel_master and not cfg.no_save:
            suffix = trainer.checkpoint_suffix
            stack.enter_context(record_pending_save(Path(cfg.save_dir), suffix, run.record.save_id))
        path = _original_save_checkpoint(cfg, trainer, *args, **kwargs)
    if not cfg.no_last_checkpoints:
        run.termination.saved_update_count = trainer.get_num_updates()
    if reason := completion.get_stop_reason(trainer):
        trainer.task.on_train_end(trainer.get_num_updates(), reason)
        run.termination.deactivate()
    return path


def _lock_and_repair_save_directory(cfg: DictConfig, trainer: Trainer) -> None:
    """Lock --save-dir, and then finish a save that was interrupted in it."""
    if cfg.no_save or not Path(cfg.save_dir).is_dir():
        return
    _run_resources.enter_context(lock_output(cfg.save_dir))
    if isinstance(trainer.task, TrainerHooks):
        repair_save_directory(cfg, trainer.checkpoint_suffix)


def _run_on_first_rank(trainer: Trainer, function: Callable[[], None]) -> None:
    """Call `function` on rank 0. The other ranks wait for it, and raise its UserError too."""
    messages: list[str | None] = [None]
    try:
        if distributed_utils.is_master(trainer.cfg.distributed_training):
            function()
    except UserError as error:
        messages = [str(error)]
    if torch.distributed.is_initialized():
        torch.distributed.broadcast_object_list(messages)
    if messages[0]:
        raise UserError(messages[0])


def _extend_state_dict(trainer: Trainer, record: RunRecord) -> None:
    """Add the run's record and the state of --patience to every checkpoint, and move a seer."""
    original_state_dict = trainer.state_dict

    def state_dict() -> CheckpointState:
        state = original_state_dict()
        state["extra_state"]["patience"] = dict(completion.get_early_stopping_state())
        record.write(state)
        separate_seer_weights(state)
        return state

    trainer.state_dict = state_dict
