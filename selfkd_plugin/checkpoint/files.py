"""Checkpoint files: safe loading, atomic saving, and listing those of a --save-dir."""

import argparse
import pickle
import re
import struct
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..errors import UserError
from ..io.atomic import atomic_file
from .state import CheckpointState

PLUGIN_STATE_KEY = "selfkd"  # of the plugin's entry in a checkpoint's `task_state`

# The non-tensor types in a checkpoint: its flags and the meters of --eval-bleu. None runs code.
SAFE_GLOBALS: list[Any] = [
    *(argparse.Namespace, defaultdict, dict, np.ndarray, np.dtype),
    *(type(np.dtype(name)) for name in ("int32", "int64", "float32", "float64")),
    # numpy 1 and 2 pickle the same two functions under different names.
    *(
        (value.__reduce__()[0], f"{package}.multiarray.{name}")
        for value, name in ((np.zeros(0), "_reconstruct"), (np.float64(0), "scalar"))
        for package in ("numpy.core", "numpy._core")
    ),
]
# What torch raises on a corrupt file.
CORRUPTION_ERRORS = (
    *(RuntimeError, EOFError, OSError, LookupError, ValueError, TypeError, AttributeError),
    *(AssertionError, struct.error, zipfile.BadZipFile),
)


@contextmanager
def wrap_load_errors(path: str | Path) -> Iterator[None]:
    """Convert torch's errors in loading `path` to a UserError that names it."""
    try:
        yield
    except pickle.UnpicklingError as error:
        if forbidden := re.search(r"GLOBAL (\S+)", str(error)):
            raise UserError(
                f"cannot load {path}: it contains {forbidden[1]}, which could execute code"
            ) from error
        raise UserError(f"{path} is not a checkpoint that can be loaded safely") from error
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
    except CORRUPTION_ERRORS as error:
        raise UserError(f"{path} is truncated, or is not a fairseq checkpoint") from error


def read_checkpoint(path: str | Path) -> CheckpointState:
    """Load a checkpoint as it was stored. Tensors are read from disk only when they are used."""
    torch.serialization.add_safe_globals(SAFE_GLOBALS)
    with wrap_load_errors(path):
        state = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    keys = state.keys() if isinstance(state, dict) else set()
    if not (keys >= {"model", "optimizer_history", "extra_state"} and keys & {"cfg", "args"}):
        raise UserError(f"{path} is not a fairseq checkpoint")
    return state


@contextmanager
def atomic_checkpoint_path(path: str | Path) -> Iterator[Path]:
    """Yield a temporary path that is renamed to `path`. Raises UserError if the write fails."""
    try:
        with atomic_file(path) as temp_path:
            yield temp_path
    except (OSError, RuntimeError) as error:  # torch reports a failed write as the latter
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        if isinstance(cause, OSError):
            cause = OSError(*cause.args)  # without the filename
        raise UserError(
            f"could not write {path}: {cause}; earlier checkpoints are intact"
        ) from error


def write_checkpoint(state: CheckpointState, path: str | Path) -> None:
    with atomic_checkpoint_path(path) as temp_path, temp_path.open("wb") as file:
        torch.save(state, file)


def get_num_updates(state: CheckpointState) -> int:
    return state["optimizer_history"][-1].get("num_updates", 0)


def get_plugin_state(state: CheckpointState) -> dict[str, Any]:
    """Return the plugin's entry in `task_state`, which is empty for a stock checkpoint."""
    return (state.get("task_state") or {}).get(PLUGIN_STATE_KEY, {})


def get_ema_state_dict(state: CheckpointState, path: str | Path) -> dict[str, torch.Tensor]:
    """Return the EMA weights of --store-ema, in fp32 where the checkpoint has them."""
    extra_state = state["extra_state"]
    if "ema" not in extra_state:
        raise UserError(f"{path} has no EMA weights: it was not trained with --store-ema")
    return {**extra_state["ema"], **extra_state.get("ema_fp32_params", {})}


def list_numbered_checkpoints(save_dir: Path, suffix: str = "") -> list[Path]:
    """Return checkpointEPOCH.pt and checkpoint_EPOCH_UPDATES.pt files, in training order."""
    pattern = re.compile(rf"checkpoint(?:(\d+)|_(\d+)_(\d+)){re.escape(suffix)}\.pt")
    ordered_paths = []
    for path in save_dir.iterdir():
        if match := pattern.fullmatch(path.name):
            # An end-of-epoch checkpoint follows those saved during that epoch.
            order = (int(match[1]), float("inf")) if match[1] else (int(match[2]), int(match[3]))
            ordered_paths.append((order, path))
    return [path for _, path in sorted(ordered_paths)]
