"""Checking and converting the checkpoint that a run resumes or fine-tunes from."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from uuid import uuid4

from fairseq import checkpoint_utils
from fairseq.file_io import PathManager
from fairseq.trainer import Trainer

from ..checkpoint import compatibility
from ..checkpoint.compatibility import ModelSignature
from ..checkpoint.files import get_num_updates, read_checkpoint
from ..checkpoint.run_record import RunRecord, read_run_record
from ..checkpoint.seer_weights import SEER_KEY, merge_seer_weights
from ..checkpoint.settings import get_config_group, get_model_settings
from ..checkpoint.state import CheckpointState
from ..compat.fairseq_0_12_2 import remove_fastpath_optimizer_state
from ..compat.patching import override_attribute
from ..errors import UserError
from .completion import PreviousRun, describe_previous_run, get_command_state
from .vocabulary import check_mappable, map_vocabulary


class CheckpointRestorer:
    """Wraps `Trainer.load_checkpoint`, which receives the selected file and the reset flags."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.record = RunRecord(uuid4().hex, removes_bleu_subwords=True)
        self.previous_run: PreviousRun | None = None
        self._original_load = trainer.load_checkpoint

    @contextmanager
    def intercept_loading(self) -> Iterator[None]:
        self.trainer.task.first_complete_epoch = 1
        pretrained_path = self.trainer.cfg.checkpoint.finetune_from_model
        try:
            with override_attribute(self.trainer, "load_checkpoint", self._load_checkpoint):
                yield
        except ValueError as error:  # fairseq's checks of --finetune-from-model
            if pretrained_path and str(error).startswith("--finetune-from-model"):
                raise UserError(str(error).partition(": {")[0]) from error
            raise

    def _load_checkpoint(
        self, filename: str, reset_optimizer: bool = False, *args: object, **kwargs: object
    ) -> dict[str, Any] | None:
        trainer, is_finetuning = self.trainer, reset_optimizer
        if not PathManager.isfile(filename):
            return self._original_load(filename, reset_optimizer, *args, **kwargs)

        # Every rank checks the file, so that none is left waiting for one that has raised.
        stored = read_checkpoint(PathManager.get_local_path(filename))
        checkpoint = compatibility.get_checkpoint_signature(stored, filename)
        command = _get_command_signature(trainer)
        (_check_finetuning if is_finetuning else _check_resuming)(checkpoint, command)
        if not is_finetuning:
            _check_seer(stored, filename, trainer)
        self._inherit_run(stored, filename)
        original_read = checkpoint_utils.load_checkpoint_to_cpu

        def read_and_convert(*args: object, **kwargs: object) -> CheckpointState:
            state = original_read(*args, **kwargs)
            merge_seer_weights(state, trainer.get_model().state_dict())
            if is_finetuning:
                map_vocabulary(state["model"], checkpoint, command, trainer.get_model())
            _convert_state(state, trainer, is_finetuning)
            return state

        with (
            override_attribute(checkpoint_utils, "load_checkpoint_to_cpu", read_and_convert),
            _wrap_mismatch_errors(filename, stored, trainer),
        ):
            extra_state = self._original_load(filename, reset_optimizer, *args, **kwargs)
        if trainer.cfg.checkpoint.no_save_optimizer_state and not is_finetuning:
            # fairseq restores the update count only together with the optimizer state.
            trainer.set_num_updates(get_num_updates(stored))
        return extra_state

    def _inherit_run(self, stored: CheckpointState, filename: str) -> None:
        cfg, record = self.trainer.cfg.checkpoint, read_run_record(stored)
        self.record.run_id = record.run_id or self.record.run_id
        self.previous_run = describe_previous_run(stored, filename)
        is_pretrained_model = filename == cfg.finetune_from_model
        if not (cfg.reset_dataloader or is_pretrained_model):
            self.record.first_complete_epoch = record.first_complete_epoch
            self.trainer.task.first_complete_epoch = record.first_complete_epoch
        if cfg.reset_optimizer or is_pretrained_model:
            self.previous_run = replace(self.previous_run, is_continued=False)
        elif _has_best_bleu(stored) and not cfg.reset_meters:  # fairseq restores that value
            self.record.removes_bleu_subwords = record.removes_bleu_subwords
            self.trainer.task.removes_bleu_subwords = record.removes_bleu_subwords


def _has_best_bleu(state: CheckpointState) -> bool:
    metric = get_config_group(state, "checkpoint").get("best_checkpoint_metric")
    return metric == "bleu" and "best" in state["extra_state"]


def _get_command_signature(trainer: Trainer) -> ModelSignature:
    signature = compatibility.get_task_signature(trainer.task, "the command")
    return replace(signature, settings=get_model_settings(get_command_state(trainer)))


def _check_resuming(checkpoint: ModelSignature, command: ModelSignature) -> None:
    compatibility.check_languages(checkpoint, command)
    compatibility.check_dictionaries(checkpoint, command)
    compatibility.check_model_settings(checkpoint, command)


def _check_seer(stored: CheckpointState, filename: str, trainer: Trainer) -> None:
    """The optimizer state of a run has entries for its seer decoder, so it fits no other run."""
    has_seer = hasattr(trainer.get_model(), SEER_KEY)
    if has_seer != (SEER_KEY in stored["extra_state"]):
        raise UserError(
            f"cannot resume from {filename} {'with' if has_seer else 'without'} --seer-forcing: "
            f"it has {'no' if has_seer else 'a'} seer decoder; use --finetune-from-model and "
            "another --save-dir"
        )


def _check_finetuning(checkpoint: ModelSignature, command: ModelSignature) -> None:
    """Allow other data and the untying of tied matrices, but no other architecture change."""
    untied = [
        name
        for name in checkpoint.settings
        if name.startswith("share_") and not command.settings.get(name)
    ]
    compatibility.check_model_settings(checkpoint, command, ignored=untied)
    check_mappable(checkpoint, command)


def _convert_state(state: CheckpointState, trainer: Trainer, is_finetuning: bool) -> None:
    """fairseq compares criterions by class name, and fails without an EMA or an iterator state."""
    history, extra_state = state["optimizer_history"][-1], state["extra_state"]
    criterion = type(trainer.get_criterion())
    compatible_names = {"CrossEntropyCriterion", *(base.__name__ for base in criterion.__mro__)}
    if history.get("criterion_name") in compatible_names:
        history["criterion_name"] = criterion.__name__
    remove_fastpath_optimizer_state(state, trainer.get_model())
    if not extra_state.get("train_iterator"):  # an export
        extra_state["train_iterator"] = {"epoch": 1, "iterations_in_epoch": 0}
    if trainer.cfg.ema.store_ema and (is_finetuning or "ema" not in extra_state):
        extra_state.pop("ema_fp32_params", None)
        extra_state["ema"] = dict(state["model"])
    if is_finetuning:
        extra_state.pop("patience", None)
        extra_state.pop("previous_training_time", None)


@contextmanager
def _wrap_mismatch_errors(
    filename: str, stored: CheckpointState, trainer: Trainer
) -> Iterator[None]:
    """Convert fairseq's errors about an incompatible checkpoint to a UserError."""
    try:
        yield
    except AssertionError as error:
        if "--reset-optimizer" not in str(error):
            raise
        raise UserError(f"cannot resume from {filename}: {error}") from error
    except Exception as error:
        if not str(error).startswith("Cannot load model parameters"):
            raise
        configs = (get_config_group(s, "model") for s in (stored, get_command_state(trainer)))
        trained, given = (config.get("arch") or config.get("_name") for config in configs)
        first_cause = " ".join(str(error.__context__).splitlines()[:2]).split()
        raise UserError(
            f"the weights of {filename} (--arch {trained}) do not fit the command's model "
            f"(--arch {given}): {' '.join(first_cause[:40])}"
        ) from error
