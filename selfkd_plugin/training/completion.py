"""Detection of a finished run, and comparison of its settings with the command's."""

import filecmp
import logging
import os
import sys
from dataclasses import dataclass, fields
from typing import cast

from fairseq.tasks import TASK_DATACLASS_REGISTRY
from fairseq.trainer import Trainer
from omegaconf import OmegaConf

from ..checkpoint.compatibility import find_setting_mismatches, format_setting
from ..checkpoint.run_record import read_run_record
from ..checkpoint.settings import Settings, get_config_group, get_training_settings
from ..checkpoint.state import CheckpointState
from ..errors import UserError
from ..io.paths import split_checkpoint_paths
from .data_digest import compute_data_digest

logger = logging.getLogger(__name__)

_PATH_SETTINGS = "teacher_path", "finetune_from_model"


@dataclass(frozen=True)
class PreviousRun:
    """How the loaded checkpoint was trained."""

    path: str
    settings: Settings
    data_digest: str | None
    is_continued: bool = True  # False for a model that is fine-tuned


def describe_previous_run(state: CheckpointState, path: str) -> PreviousRun:
    settings = get_training_settings(state)
    data_digest = read_run_record(state).data_digest or compute_data_digest(
        get_config_group(state, "task").get("data"), settings["train_subset"]
    )
    return PreviousRun(path, settings, data_digest)


def get_command_state(trainer: Trainer) -> CheckpointState:
    """Return the command's config in the form that a checkpoint stores it in."""
    config = OmegaConf.to_container(trainer.cfg, resolve=True, enum_to_str=True)
    return {"cfg": cast(dict, config)}


def get_early_stopping_state() -> dict[str, float]:
    """Return the state of --patience, which fairseq keeps on a function and does not save.

    The function is in `__main__` under `python -m fairseq_cli.train`, or in a copy of that script.
    """
    for name in "__main__", "fairseq_cli.train":
        if function := getattr(sys.modules.get(name), "should_stop_early", None):
            return vars(function)
    return {}


def get_stop_reason(trainer: Trainer, next_epoch: int = 1) -> str | None:
    """Return the limit that the run has reached, as a flag and its value."""
    limits, patience = trainer.cfg.optimization, trainer.cfg.checkpoint.patience
    if 0 < limits.max_update <= trainer.get_num_updates():
        return f"--max-update {limits.max_update}"
    if 0 < limits.max_epoch < next_epoch:
        return f"--max-epoch {limits.max_epoch}"
    if 0 < patience <= get_early_stopping_state().get("num_runs", 0):
        return f"--patience {patience}"
    if trainer.get_num_updates() == 0:
        return None
    if 0 < limits.stop_time_hours < trainer.cumulative_training_time() / 3600:
        return f"--stop-time-hours {limits.stop_time_hours}"
    if trainer.get_lr() <= limits.stop_min_lr and next_epoch > 1:
        return f"--stop-min-lr {limits.stop_min_lr}"
    return None


def check_finished_run(trainer: Trainer, previous_run: PreviousRun | None, reason: str) -> None:
    """Raise UserError if the command asks for another model than the finished one."""
    if previous_run and (changes := _find_changes(trainer, previous_run)):
        raise UserError(
            f"{previous_run.path} has already finished ({reason}), but with other settings: "
            f"{changes}. Choose another --save-dir, or raise the limit to continue it"
        )


def log_changed_settings(trainer: Trainer, previous_run: PreviousRun | None) -> None:
    if previous_run is None or not previous_run.is_continued:
        return
    if changes := _find_changes(trainer, previous_run):
        logger.info("continuing %s with other settings: %s", previous_run.path, changes)


def _find_changes(trainer: Trainer, previous_run: PreviousRun) -> str:
    command = get_command_state(trainer)
    task_config, given = get_config_group(command, "task"), get_training_settings(command)
    trained = _get_task_defaults(str(task_config.get("_name"))) | previous_run.settings
    changes = [
        f"it has {format_setting(name, trained)}, the command {format_setting(name, given)}"
        for name in find_setting_mismatches(given, trained)
        if name in given
        and not (name in _PATH_SETTINGS and _may_be_same_file(trained.get(name), given[name]))
    ]
    data_digest = compute_data_digest(task_config.get("data"), given["train_subset"])
    if data_digest and previous_run.data_digest and data_digest != previous_run.data_digest:
        changes.append(
            f"it has other training data (digest {previous_run.data_digest}) than "
            f"{task_config['data']} ({data_digest})"
        )
    return "; ".join(changes)


def _get_task_defaults(task_name: str) -> Settings:
    """Return the values that a checkpoint implies for the task's settings that it lacks."""
    config_class = TASK_DATACLASS_REGISTRY.get(task_name)
    return {
        field.name: field.default
        for field in (fields(config_class) if config_class else ())
        if field.default is None or isinstance(field.default, int | float)
    }


def _may_be_same_file(recorded_path: object, given_path: object) -> bool:
    """A recorded file that no longer exists may have been moved to the given path."""
    if not (isinstance(recorded_path, str) and isinstance(given_path, str)):
        return False
    recorded, given = map(split_checkpoint_paths, (recorded_path, given_path))
    return len(recorded) == len(given) and all(
        not all(map(os.path.isfile, pair)) or filecmp.cmp(*pair, shallow=False)
        for pair in zip(recorded, given, strict=True)
    )
