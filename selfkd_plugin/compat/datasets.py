"""Fixes for fairseq's reading of a data directory's dictionaries and binary files."""

from pathlib import Path
from textwrap import shorten
from typing import TextIO

from fairseq.data import Dictionary, indexed_dataset
from torch.utils.data import Dataset

from ..errors import UserError
from ..text.indexed_dataset import check_dataset

_original_add_from_file = Dictionary.add_from_file
_original_make_dataset = indexed_dataset.make_dataset


def install() -> None:
    Dictionary.add_from_file = _add_from_file
    indexed_dataset.make_dataset = _make_dataset


def _add_from_file(dictionary: Dictionary, f: str | TextIO) -> None:
    """fairseq's errors name no file, and one of them is a bare Exception."""
    try:
        _original_add_from_file(dictionary, f)
    except Exception as error:
        if isinstance(error, OSError) or not isinstance(f, str):
            raise
        raise UserError(f"{f} is not a fairseq dictionary: {shorten(str(error), 120)}") from error


def _make_dataset(path: str, impl: str, *args: object, **kwargs: object) -> Dataset:
    """A truncated file fails only at the first sentence that it lacks, which may be hours away."""
    index_path = Path(f"{path}.idx")
    # "cached" is what fairseq assumes of an index that it does not recognise.
    if impl in ("mmap", "cached") and index_path.is_file():
        with index_path.open("rb") as file:
            is_legacy = file.read(8) == indexed_dataset.IndexedDataset._HDR_MAGIC
        if not is_legacy:
            check_dataset(index_path, Path(f"{path}.bin"))
    return _original_make_dataset(path, impl, *args, **kwargs)
