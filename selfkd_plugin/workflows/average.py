"""`selfkd average`: the mean of several checkpoints' weights."""

import math
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

import torch
from torch import Tensor

from ..checkpoint import compatibility
from ..checkpoint.files import (
    get_ema_state_dict,
    get_num_updates,
    list_numbered_checkpoints,
    read_checkpoint,
    write_checkpoint,
)
from ..checkpoint.run_record import is_same_run
from ..checkpoint.seer_weights import SEER_KEY
from ..checkpoint.settings import get_config_group
from ..checkpoint.state import CheckpointState
from ..errors import UserError
from ..io.locks import lock_output
from ..io.outputs import check_output_path

DEFAULT_COUNT = 5
CheckpointsByPath = dict[Path, CheckpointState]


def average(
    inputs: Sequence[str | Path],
    out: str | Path,
    *,
    last: int | None = None,
    best: int | None = None,
    ema: bool = False,
) -> list[Path]:
    """Write the mean of some checkpoints to `out`, and return them in training order.

    `inputs` is one --save-dir, of which the last five are the default, or files, all by default.
    """
    out = Path(out)
    with lock_output(out):
        _check_output(out)
        states = _select_checkpoints([Path(path) for path in inputs], last, best)
        check_output_path(out, "--out", states, replaces_checkpoint=True)
        _check_compatible(states)
        write_checkpoint(build_average(states, ema), out)
    return list(states)


def build_average(states: CheckpointsByPath, ema: bool) -> CheckpointState:
    """Return the last checkpoint with the mean weights, and no optimizer state, EMA or seer."""
    weights = [get_ema_state_dict(s, path) if ema else s["model"] for path, s in states.items()]
    newest = list(states.values())[-1]
    result = newest.copy()
    result.pop("last_optimizer_state", None)
    extra = {k: v for k, v in newest["extra_state"].items() if not k.startswith("ema")}
    extra.pop(SEER_KEY, None)
    result["extra_state"] = {**extra, "val_loss": None, "averaged": [p.name for p in states]}
    result["model"] = _average_weights(weights)
    return result


def _check_output(out: Path) -> None:
    try:
        replaceable = not out.exists() or "averaged" in read_checkpoint(out)["extra_state"]
    except UserError:
        replaceable = False
    if not replaceable:
        raise UserError(f"{out} exists and is not an earlier average; choose another --out")


def _select_checkpoints(
    inputs: list[Path], last: int | None, best: int | None
) -> CheckpointsByPath:
    if last and best:
        raise UserError(f"--last {last} and --best {best} are mutually exclusive")
    if len(inputs) == 1 and inputs[0].is_dir():
        count, origin = last or best or DEFAULT_COUNT, str(inputs[0])
        states = _read_save_directory(inputs[0], None if best else count)
    else:
        count, origin = last or best or len(set(inputs)), "the list"
        states = {path: read_checkpoint(path) for path in inputs}
    states = _sort_by_score(states) if best else _sort_by_update(states)
    if len(states) < max(count, 1):
        kind = "validated checkpoints" if best else "checkpoints"
        names = ", ".join(path.name for path in states) or "none"
        raise UserError(f"{count} {kind} are needed, but {origin} has {len(states)}: {names}")
    return _sort_by_update(dict(list(states.items())[-count:]))


def _read_save_directory(save_dir: Path, max_count: int | None) -> CheckpointsByPath:
    """Read the newest `max_count` checkpoints of a --save-dir, or all. Each update counts once.

    checkpoint_last.pt marks the run's end: later checkpoints were abandoned by a rollback.
    """
    last = save_dir / "checkpoint_last.pt"
    final = {last: read_checkpoint(last)} if last.exists() else {}
    end = get_num_updates(final[last]) if final else math.inf
    paths = list_numbered_checkpoints(save_dir)[::-1]
    paths += [] if max_count else sorted(save_dir.glob("checkpoint[._]best*.pt"))
    by_update: dict[int, tuple[Path, CheckpointState]] = {}
    for path in paths:
        if len(by_update) == max_count:
            break
        state = read_checkpoint(path)
        if get_num_updates(state) <= end:
            by_update.setdefault(get_num_updates(state), (path, state))
    return dict(by_update.values()) | ({} if end in by_update else final)


def _sort_by_update(states: CheckpointsByPath) -> CheckpointsByPath:
    return dict(sorted(states.items(), key=lambda item: get_num_updates(item[1])))


def _sort_by_score(states: CheckpointsByPath) -> CheckpointsByPath:
    """Order by validation score, the best last. Copies of one checkpoint count once."""
    scored = {}
    for path, state in reversed(states.items()):
        if (score := state["extra_state"].get("val_loss")) is not None:
            is_maximized = get_config_group(state, "checkpoint").get(
                "maximize_best_checkpoint_metric"
            )
            scored[score if is_maximized else -score, get_num_updates(state)] = path
    return {scored[key]: states[scored[key]] for key in sorted(scored)}


def _check_compatible(states: CheckpointsByPath) -> None:
    """Raise UserError unless the checkpoints, which are in training order, are of one model."""
    signatures = {
        path: compatibility.get_checkpoint_signature(s, path) for path, s in states.items()
    }
    compatibility.check_ensemble(states)
    for earlier, later in pairwise(states):
        compatibility.check_model_settings(signatures[later], signatures[earlier])
        compatibility.check_shapes(signatures[later], signatures[earlier])
        if not is_same_run(states[earlier], states[later]):
            raise UserError(
                f"{_describe_run(earlier, states[earlier])} and "
                f"{_describe_run(later, states[later])} do not come from one run, so their mean "
                f"is not a valid model; decode them as an ensemble with --path {earlier}:{later}"
            )


def _describe_run(path: Path, state: CheckpointState) -> str:
    seed = get_config_group(state, "common").get("seed")
    save_dir = get_config_group(state, "checkpoint").get("save_dir")
    origin = "an export" if seed is None else f"--seed {seed}, --save-dir {save_dir}"
    return f"{path} ({origin})"


def _average_weights(models: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    """Sum in float64. A tensor with several names stays one tensor."""
    averaged: dict[str, Tensor] = {}
    by_identity: dict[tuple[object, ...], Tensor] = {}
    for name, tensor in models[-1].items():
        identity = tensor.shape, *(model[name].data_ptr() for model in models)
        if identity not in by_identity and tensor.is_floating_point():
            total = torch.zeros_like(tensor, dtype=torch.float64)
            for model in models:
                total += model[name]
            by_identity[identity] = total.div_(len(models)).float()
        averaged[name] = by_identity.get(identity, tensor)
    return averaged
