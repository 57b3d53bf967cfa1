"""Reading a data directory's binarised text, whichever `--dataset-impl` wrote it."""

import glob
import struct
from collections.abc import Iterable
from pathlib import Path
from typing import Protocol

import numpy as np
from fairseq.data import data_utils, indexed_dataset
from torch import Tensor

from ..errors import UserError
from ..text.directions import Direction

# Not the maximum: a model learns nothing about long inputs from a few outliers.
LENGTH_PERCENTILE = 99.9


class TokenDataset(Protocol):
    """The interface that fairseq's indexed datasets share. Each item ends in EOS."""

    sizes: np.ndarray

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Tensor: ...


def load_dataset(prefix: Path) -> TokenDataset:
    """Open PREFIX.bin and PREFIX.idx for random access."""
    implementation = indexed_dataset.infer_dataset_impl(str(prefix))
    if implementation is None:
        raise UserError(f"{prefix}.idx is not a fairseq index, or {prefix}.bin is missing")
    # fairseq infers "cached" for a lazy dataset, and that class returns only prefetched items.
    implementation = "lazy" if implementation == "cached" else implementation
    return data_utils.load_indexed_dataset(str(prefix), dataset_impl=implementation)


def measure_training_length(directory: Path, directions: Iterable[Direction]) -> int | None:
    """Return the length in subwords that LENGTH_PERCENTILE percent of the training sources fit in.

    Return None if `directory` holds no binarised training sources of `directions`.
    """
    suffixes = {
        f".{pair}.{source}.idx"
        for source, target in directions
        for pair in (f"{source}-{target}", f"{target}-{source}")
    }
    index_paths = [
        path for suffix in suffixes for path in directory.glob(f"train*{glob.escape(suffix)}")
    ]
    sizes = np.concatenate([np.zeros(0, np.int32), *map(_read_sizes, index_paths)])
    if not len(sizes):
        return None
    return int(np.percentile(sizes, LENGTH_PERCENTILE, method="higher", overwrite_input=True)) - 1


def _read_sizes(index_path: Path) -> np.ndarray:
    """Return each sentence's token count, with its EOS, without reading the `.bin` file."""
    prefix = str(index_path.with_suffix(""))
    try:
        implementation = indexed_dataset.infer_dataset_impl(prefix)
        if implementation == "mmap":
            index = indexed_dataset.MMapIndexedDataset.Index(str(index_path))
            return np.array(index.sizes)  # a copy, since the index unmaps its file when deleted
        if implementation == "cached":
            return indexed_dataset.IndexedDataset(prefix).sizes
    except (ValueError, AssertionError, KeyError, struct.error) as error:
        raise UserError(f"{index_path} is truncated, or is not a fairseq index") from error
    return np.zeros(0, np.int32)
