"""Atomic writes of files and directories."""

import errno
import glob
import json
import os
import re
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from ..errors import UserError
from .locks import LOCK_SUFFIX

_TEMP_SUFFIX = ".selfkd_partial"
_DISK_FULL_ERRNOS = errno.ENOSPC, errno.EDQUOT, errno.EFBIG


@contextmanager
def atomic_file(path: str | Path) -> Iterator[Path]:
    """Yield a temporary path that is renamed to `path` if the block succeeds."""
    path = Path(path)
    # A fixed name, so that a retry overwrites the temporary file of a killed process.
    temp_path = path.with_name(f".{path.name}.partial")
    try:
        with _add_path_to_disk_full_error(path):
            yield temp_path
            _fsync_file(temp_path)
        temp_path.replace(path)
    finally:
        temp_path.unlink(missing_ok=True)


def write_json(path: Path, value: object) -> None:
    with atomic_file(path) as temp_path:
        temp_path.write_text(json.dumps(value, indent=2) + "\n", "utf-8")


@contextmanager
def atomic_directory(
    path: str | Path, replaces: Collection[str] = (), index_file: str | None = None
) -> Iterator[Path]:
    """Yield a temporary directory whose files are moved to `path` if the block succeeds.

    A new `path` is created by one rename. An existing one keeps all its entries except the files
    named in `replaces`. `index_file`, which lists the other files, is replaced after the old files
    are deleted and before the new ones are moved in, so an interrupted update is detectable.
    """
    path = Path(path).resolve()
    existed = path.exists()
    # An existing directory may be a mount point, and a rename cannot cross file systems.
    stem = path / _TEMP_SUFFIX if existed else path.with_name(f".{path.name}{_TEMP_SUFFIX}")
    remove_temp_directories(path)
    # The name includes the PID, so that concurrent processes never share the directory.
    temp_dir = stem.with_name(f"{stem.name}{os.getpid()}")
    temp_dir.mkdir(parents=True)
    try:
        with _add_path_to_disk_full_error(path):
            yield temp_dir
            for file in temp_dir.rglob("*"):
                if file.is_file():
                    _fsync_file(file)
        if existed:
            _replace_files(temp_dir, path, replaces, index_file)
        else:
            temp_dir.rename(path)
    finally:
        shutil.rmtree(temp_dir, ignore_errors=True)


def remove_temp_directories(path: Path) -> None:
    """Remove the temporary directories of a killed `atomic_directory(path)`."""
    path = path.resolve()
    siblings = path.parent.glob(f".{glob.escape(path.name)}{_TEMP_SUFFIX}*")
    for temp_dir in *siblings, *path.glob(f"{_TEMP_SUFFIX}*"):
        shutil.rmtree(temp_dir)


def find_partial_files(directory: Path, name_pattern: str) -> list[Path]:
    """Return the temporary files of a killed `atomic_file` for names that match `name_pattern`."""
    return [
        path
        for path in directory.iterdir()
        if re.fullmatch(rf"\.({name_pattern})\.partial", path.name)
    ]


def is_empty_or_missing(path: Path) -> bool:
    """Return whether `path` is missing, or a directory with only temporary and lock files."""
    is_temporary = re.compile(rf"{_TEMP_SUFFIX}.*|\..+(\.partial|{LOCK_SUFFIX})").fullmatch
    return not path.exists() or (
        path.is_dir() and all(is_temporary(entry.name) for entry in path.iterdir())
    )


def _replace_files(
    temp_dir: Path, path: Path, replaces: Collection[str], index_file: str | None
) -> None:
    names = sorted(
        (entry.name for entry in temp_dir.iterdir()), key=lambda name: name != index_file
    )
    for name in names:
        if name not in replaces and os.path.lexists(path / name):
            raise UserError(
                f"cannot write {path / name}: the file already exists and was not created by "
                "selfkd; move it or choose another --out"
            )
    for entry in list(path.iterdir()):
        if entry.name in replaces and entry.name != index_file:
            entry.unlink()
    for name in names:
        (temp_dir / name).replace(path / name)


@contextmanager
def _add_path_to_disk_full_error(path: Path) -> Iterator[None]:
    """Attach `path` to a disk-full error: a failed write names no file, and a copy its source."""
    try:
        yield
    except OSError as error:
        if error.errno not in _DISK_FULL_ERRNOS:
            raise
        raise OSError(error.errno, error.strerror, str(path)) from error


def _fsync_file(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())
