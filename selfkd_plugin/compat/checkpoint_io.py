"""Fixes for fairseq's reading, writing and copying of checkpoint files."""

import os
import shutil

import torch
from fairseq import checkpoint_utils
from fairseq.file_io import PathManager

from ..checkpoint.files import (
    SAFE_GLOBALS,
    atomic_checkpoint_path,
    wrap_load_errors,
    write_checkpoint,
)
from ..checkpoint.settings import disable_pretrained_embeddings
from ..checkpoint.state import CheckpointState

_original_copy = PathManager.copy
_original_save = checkpoint_utils.torch_persistent_save
_original_load = checkpoint_utils.load_checkpoint_to_cpu


def install() -> None:
    # From version 2.6, torch loads only allow-listed types, and so no fairseq checkpoint.
    torch.serialization.add_safe_globals(SAFE_GLOBALS)
    PathManager.copy = staticmethod(_copy_atomically)
    checkpoint_utils.torch_persistent_save = _save_atomically
    checkpoint_utils.load_checkpoint_to_cpu = _load_checkpoint_to_cpu


def _copy_atomically(src_path: str, dst_path: str, overwrite: bool = False) -> bool:
    """checkpoint_last.pt is a plain copy, which a kill or a full disk would truncate."""
    if not (overwrite and os.path.isfile(src_path) and PathManager.supports_rename(dst_path)):
        return _original_copy(src_path, dst_path, overwrite)
    with atomic_checkpoint_path(dst_path) as temp_path:
        shutil.copyfile(src_path, temp_path)
    return True


def _save_atomically(obj: CheckpointState, filename: str, async_write: bool = False) -> None:
    """fairseq does not flush a save to disk, and appends a retry to the failed write's bytes."""
    if async_write or not PathManager.supports_rename(filename):
        _original_save(obj, filename, async_write)
        return
    write_checkpoint(obj, filename)


def _load_checkpoint_to_cpu(path: str, *args: object, **kwargs: object) -> CheckpointState:
    """torch's errors name no file, and advise disabling `weights_only`.

    To build the model, fairseq would also read the pretrained embeddings of training again.
    """
    with wrap_load_errors(path):
        state = _original_load(path, *args, **kwargs)
    for config in state.get("args"), getattr(state.get("cfg"), "model", None):
        disable_pretrained_embeddings(config)
    return state
