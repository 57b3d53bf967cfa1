"""Removing layers from the Transformer in a checkpoint."""

import re
from collections.abc import Sequence

from torch import Tensor

from ..errors import UserError
from .settings import get_config_group, set_model_setting
from .state import CheckpointState

STACKS = "encoder", "decoder"
DEFAULT_MIN_STUDENT_LAYERS = 2  # of --aio-kd-min-layers


def select_layer_indices(depth: int, count: int) -> list[int]:
    """Return `count` evenly spaced indices below `depth`: the first and, if count > 1, the last."""
    return [round(index * (depth - 1) / max(1, count - 1)) for index in range(count)]


def list_student_depths(
    encoder_depth: int, decoder_depth: int, min_layers: int
) -> list[tuple[int, int]]:
    """Return the (encoder layers, decoder layers) of every student that --aio-kd trains."""
    return [
        (encoder_layers, decoder_layers)
        for encoder_layers in range(min_layers, encoder_depth + 1)
        for decoder_layers in range(min_layers, min(encoder_layers, decoder_depth) + 1)
    ]


def prune_layers(state: CheckpointState, stack: str, count: int | None) -> bool:
    """Keep `count` layers of `stack`, "encoder" or "decoder", or all if it is None.

    They are evenly spaced, or in a model trained with --aio-kd the first ones. Edits the weights,
    the EMA and the config of `state` in place. Returns whether a layer was removed.
    """
    depth = _count_layers(state, stack)
    if count is not None and not 1 <= count <= depth:
        raise UserError(f"--{stack}-layers must be from 1 to the checkpoint's {depth}, got {count}")
    indices = select_layer_indices(depth, count or depth)
    if get_config_group(state, "task").get("aio_kd"):
        indices = list(range(len(indices)))
    state["model"] = _select_layers(state["model"], stack, indices)
    extra_state = state.get("extra_state", {})
    for key in extra_state.keys() & {"ema", "ema_fp32_params"}:
        extra_state[key] = _select_layers(extra_state[key], stack, indices)
    set_model_setting(state, f"{stack}_layers", len(indices))
    set_model_setting(state, f"{stack}_layers_to_keep", None)  # fairseq would prune again
    return len(indices) < depth


def extract_student(
    state: CheckpointState, path: str, encoder_layers: int | None, decoder_layers: int | None
) -> None:
    """Reduce `state` to one of its AIO-KD students, in place. A count of None keeps that stack."""
    counts = dict(zip(STACKS, (encoder_layers, decoder_layers), strict=True))
    flags = " ".join(f"--{name}-layers {n}" for name, n in counts.items() if n is not None)
    if not flags:
        return
    task = get_config_group(state, "task")
    if not task.get("aio_kd"):
        raise UserError(
            f"{flags} needs a model trained with --aio-kd, and {path} was not; "
            "`selfkd finetune` trains a shallower model from any other"
        )
    encoder_depth, decoder_depth = (_count_layers(state, stack) for stack in STACKS)
    min_layers = int(str(task.get("aio_kd_min_layers") or DEFAULT_MIN_STUDENT_LAYERS))
    trained_depths = list_student_depths(encoder_depth, decoder_depth, min_layers)
    depths = tuple(_count_layers(state, name) if n is None else n for name, n in counts.items())
    if depths not in [*trained_depths, (encoder_depth, decoder_depth)]:
        raise UserError(
            f"{flags}: {path} has no student with {depths[0]} + {depths[1]} layers; "
            f"it has {', '.join(f'{encoder} + {decoder}' for encoder, decoder in trained_depths)}"
        )
    for stack, count in counts.items():
        prune_layers(state, stack, count)


def _match_layer_key(key: str, stack: str) -> re.Match[str] | None:
    return re.fullmatch(rf"{stack}\.layers\.(\d+)\.(.+)", key)


def _count_layers(state: CheckpointState, stack: str) -> int:
    return len({match[1] for key in state["model"] if (match := _match_layer_key(key, stack))})


def _select_layers(
    weights: dict[str, Tensor], stack: str, indices: Sequence[int]
) -> dict[str, Tensor]:
    """Return `weights` with only the layers `indices` of `stack`, renumbered from 0."""
    selected = {}
    for key, tensor in weights.items():
        if (match := _match_layer_key(key, stack)) is None:
            selected[key] = tensor
        elif (index := int(match[1])) in indices:
            selected[f"{stack}.layers.{indices.index(index)}.{match[2]}"] = tensor
    return selected
