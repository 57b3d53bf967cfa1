"""Loading checkpoints for fairseq-generate, fairseq-interactive and fairseq-validate.

These commands build their task from their own flags, and compare no checkpoint with it.
"""

import os
from collections.abc import Sequence

from fairseq import checkpoint_utils
from fairseq.models import BaseFairseqModel
from fairseq.tasks import FairseqTask
from fairseq.tasks.translation import TranslationConfig, TranslationTask
from omegaconf import DictConfig

from .compatibility import check_ensemble, check_task
from .files import get_plugin_state, read_checkpoint
from .settings import get_config_group
from .state import CheckpointState

_original_load = checkpoint_utils.load_model_ensemble_and_task


def install() -> None:
    checkpoint_utils.load_model_ensemble_and_task = _load_model_ensemble_and_task


def _load_model_ensemble_and_task(
    filenames: Sequence[str],
    arg_overrides: dict[str, object] | None = None,
    task: FairseqTask | None = None,
    *args: object,
    **kwargs: object,
) -> tuple[list[BaseFairseqModel], DictConfig, FairseqTask]:
    is_plugin_task = hasattr(task, "languages")
    if task is not None and (is_plugin_task or type(task) is TranslationTask):
        states = {path: read_checkpoint(path) for path in filenames if os.path.isfile(path)}
        if is_plugin_task:
            for path, state in states.items():
                check_task(state, path, task)
            check_ensemble(states)
        else:
            _check_upstream_task(task, states)
        for state in states.values():
            _raise_position_limits(task.cfg, state)
    return _original_load(filenames, arg_overrides, task, *args, **kwargs)


def _check_upstream_task(task: FairseqTask, states: dict[str, CheckpointState]) -> None:
    """A multilingual checkpoint is left to its model, which names the task that it needs."""
    for path, state in states.items():
        if (entry := get_plugin_state(state)) and "directions" not in entry:
            check_task(state, path, task)


def _raise_position_limits(task_config: DictConfig, state: CheckpointState) -> None:
    """Replace a default limit by the higher one of training. The model applies its own too."""
    trained = get_config_group(state, "task")
    for name in "max_source_positions", "max_target_positions":
        default, limit = getattr(TranslationConfig, name), trained.get(name)
        if getattr(task_config, name, None) == default and isinstance(limit, int):
            setattr(task_config, name, max(default, limit))
