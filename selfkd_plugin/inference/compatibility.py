"""Loading the checkpoints that the fairseq engine can decode, and rejecting the others."""

from collections.abc import Mapping, Sequence
from textwrap import shorten

from fairseq.models import BaseFairseqModel, FairseqEncoderDecoderModel
from fairseq.models.nat import FairseqNATModel
from fairseq.tasks import TASK_REGISTRY, FairseqTask

from ..checkpoint.compatibility import check_ensemble
from ..checkpoint.files import read_checkpoint
from ..checkpoint.state import CheckpointState
from ..errors import UserError
from ..models.loading import get_architecture, get_checkpoint_config, get_model_class, load_model
from ..models.nat import NonAutoregressiveModel

# What fairseq raises when a checkpoint's settings or weights do not fit its architecture.
_BUILD_ERRORS = (
    *(RuntimeError, ValueError, TypeError, AttributeError, LookupError, AssertionError),
    *(ImportError, OSError),
)


def read_decodable_checkpoints(paths: Sequence[str]) -> dict[str, CheckpointState]:
    """Return the checkpoints by path. Raise UserError unless they can be decoded together."""
    if not paths:
        raise UserError("--path must name at least one checkpoint, got none")
    states = {path: read_checkpoint(path) for path in paths}
    for path, state in states.items():
        _check_model_and_task(path, state)
        args = state.get("args")
        # fairseq's earliest checkpoints have one limit for both sides.
        if args and hasattr(args, "max_positions") and not hasattr(args, "max_source_positions"):
            args.max_source_positions = args.max_target_positions = args.max_positions
    if len(states) > 1:
        _check_ensemble_members(states)
    return states


def is_nat_checkpoint(path: str, state: CheckpointState) -> bool:
    return issubclass(get_model_class(path, state), NonAutoregressiveModel)


def build_model(
    task: FairseqTask, path: str, state: CheckpointState, ema: bool
) -> BaseFairseqModel:
    """Call `load_model`, and convert fairseq's failure to build the model into a UserError."""
    try:
        return load_model(task, path, state, ema)
    except _BUILD_ERRORS as error:
        cause = shorten(f"{type(error).__name__}: {error}", 300)
        raise UserError(f"cannot build the {get_architecture(state)} in {path}: {cause}") from error


def _check_ensemble_members(states: Mapping[str, CheckpointState]) -> None:
    for path, state in states.items():
        if is_nat_checkpoint(path, state):
            raise UserError(
                f"--path: {path} is non-autoregressive ({get_architecture(state)}), "
                "and cannot be in an ensemble"
            )
    check_ensemble(states)


def _check_model_and_task(path: str, state: CheckpointState) -> None:
    model_class, task_config = get_model_class(path, state), get_checkpoint_config(state, "task")
    task_name = getattr(task_config, "task", None) or getattr(task_config, "_name", None)
    task_name = task_name if task_name in TASK_REGISTRY else "translation"
    # fairseq's other tasks add tokens to the dictionary or to the input, or use another generator.
    is_other_fairseq_task = task_name != "translation" and TASK_REGISTRY[
        task_name
    ].__module__.startswith("fairseq.")
    if issubclass(model_class, FairseqNATModel):
        cause = f"its architecture {get_architecture(state)} needs iterative refinement"
    elif is_other_fairseq_task:
        cause = f"it was trained with --task {task_name}"
    elif not issubclass(model_class, FairseqEncoderDecoderModel):
        cause = f"its architecture {get_architecture(state)} is not an encoder-decoder model"
    else:
        return
    raise UserError(
        f"selfkd cannot run {path}: {cause}; use fairseq-interactive with --task {task_name}"
    )
