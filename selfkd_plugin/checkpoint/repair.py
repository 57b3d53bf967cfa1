"""Completion of a save that a kill or a full disk interrupted.

fairseq writes one file, and then copies it to its other names, checkpoint_last.pt last of all.
"""

import logging
import re
import shutil
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from fairseq.data import data_utils
from omegaconf import DictConfig

from ..errors import UserError
from ..io.atomic import find_partial_files
from .files import (
    atomic_checkpoint_path,
    get_num_updates,
    list_numbered_checkpoints,
    read_checkpoint,
)
from .run_record import read_run_record
from .state import CheckpointState

logger = logging.getLogger(__name__)


@contextmanager
def record_pending_save(directory: Path, suffix: str, save_id: str) -> Iterator[None]:
    """Keep a marker file in `directory` until the block has succeeded.

    Only the marker distinguishes a checkpoint_last.pt that a save did not reach from an older one
    that the user has put there.
    """
    directory.mkdir(parents=True, exist_ok=True)
    marker = _get_marker_path(directory, suffix)
    with atomic_checkpoint_path(marker) as temp_path:
        temp_path.write_text(_describe_save(directory, suffix, save_id), "utf-8")
    yield
    marker.unlink()


def repair_save_directory(cfg: DictConfig, suffix: str) -> None:
    """Remove the partial files of an interrupted save, and complete it if one file is intact."""
    directory = Path(cfg.save_dir)
    # The next save may have other names, so it would not reclaim these.
    names = rf"checkpoint(\d+|_\d+_\d+|_last|_best|\.best_.+_[-\d.]+){re.escape(suffix)}\.pt"
    for temp_path in find_partial_files(directory, names):
        temp_path.unlink()
    if cfg.restore_file == "checkpoint_last.pt" and not cfg.no_last_checkpoints:
        _repair_last_checkpoint(cfg, suffix)
    _get_marker_path(directory, suffix).unlink(missing_ok=True)


def _get_marker_path(directory: Path, suffix: str) -> Path:
    return directory / f".pending_save{suffix}"


def _describe_save(directory: Path, suffix: str, save_id: str | None) -> str:
    """Return the marker's text: the save, and the checkpoint_last.pt that it is to replace."""
    last = directory / f"checkpoint_last{suffix}.pt"
    if not zipfile.is_zipfile(last):
        return f"{save_id}\n"
    with zipfile.ZipFile(last) as archive:
        checksums = [entry.CRC for entry in archive.infolist()]
    return f"{save_id} replaces {zlib.crc32(str(checksums).encode())}\n"


def _find_replacement(directory: Path, suffix: str) -> Path | None:
    """Return the checkpoint that checkpoint_last.pt should be a copy of, or None if it is valid."""
    last, best = (directory / f"checkpoint_{name}{suffix}.pt" for name in ("last", "best"))
    marker = _get_marker_path(directory, suffix)
    is_last_valid = zipfile.is_zipfile(last) or _is_legacy_checkpoint(last)
    if is_last_valid and not marker.exists():
        return None
    paths = (
        *list_numbered_checkpoints(directory, suffix),
        best,
        *_list_best_checkpoints(directory, ".+", suffix),
    )
    update_counts = {}
    for path in filter(zipfile.is_zipfile, reversed(paths)):
        state = read_checkpoint(path)
        update_counts[path] = get_num_updates(state)
        description = _describe_save(directory, suffix, read_run_record(state).save_id)
        if marker.exists() and marker.read_text("utf-8") == description:
            return path
    return (
        None if is_last_valid else max(update_counts, key=update_counts.__getitem__, default=None)
    )


def _is_legacy_checkpoint(path: Path) -> bool:
    """Return whether `path` is a valid checkpoint in torch 1.5's format, which is not a ZIP."""
    try:
        read_checkpoint(path)
    except UserError:
        return False
    return True


def _repair_last_checkpoint(cfg: DictConfig, suffix: str) -> None:
    """Copy the newest valid checkpoint to the filenames that its save did not write."""
    directory = Path(cfg.save_dir)
    last, best = (directory / f"checkpoint_{name}{suffix}.pt" for name in ("last", "best"))
    if (newest := _find_replacement(directory, suffix)) is None:
        return
    state = read_checkpoint(newest)
    logger.warning("%s is missing, truncated or outdated; resuming from %s", last, newest.name)
    score, destinations = state["extra_state"].get("val_loss"), []
    if score is not None:
        destinations += [best] * (score == state["extra_state"].get("best"))
        destinations += _get_keep_best_paths(cfg, state, suffix)
    for destination in *destinations, last:
        if destination != newest:
            with atomic_checkpoint_path(destination) as temp_path:
                shutil.copyfile(newest, temp_path)


def _list_best_checkpoints(directory: Path, metric: str, suffix: str) -> dict[Path, float]:
    """Return the files of --keep-best-checkpoints, with the scores in their names."""
    pattern = re.compile(rf"checkpoint\.best_{metric}_(-?\d+\.?\d*){re.escape(suffix)}\.pt")
    return {
        path: float(match[1])
        for path in directory.iterdir()
        if (match := pattern.fullmatch(path.name))
    }


def _get_keep_best_paths(cfg: DictConfig, state: CheckpointState, suffix: str) -> list[Path]:
    """Return the path that fairseq's --keep-best-checkpoints gives a checkpoint, if any."""
    if cfg.keep_best_checkpoints <= 0:
        return []
    directory, metric, extra_state = (
        Path(cfg.save_dir),
        cfg.best_checkpoint_metric,
        state["extra_state"],
    )
    score, position = extra_state["val_loss"], extra_state["train_iterator"]
    kept_scores = [*_list_best_checkpoints(directory, re.escape(metric), suffix).values()] or [
        extra_state["best"]
    ]
    if (
        score < min(kept_scores)
        if cfg.maximize_best_checkpoint_metric
        else score > max(kept_scores)
    ):
        return []
    # An end-of-epoch checkpoint stores the number of the next epoch.
    epoch = position["epoch"] - (position["iterations_in_epoch"] == 0)
    with data_utils.numpy_seed(epoch, get_num_updates(state), score):
        tie_breaker = np.random.randint(0, cfg.keep_best_checkpoints)
    return [directory / f"checkpoint.best_{metric}_{score:.3f}{tie_breaker}{suffix}.pt"]
