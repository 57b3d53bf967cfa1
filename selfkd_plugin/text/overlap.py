"""Valid and test pairs that also occur in the training data."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from .corpus import CorpusSplit
from .data_directory import DataDirectory
from .dictionary import read_vocabulary
from .directions import Direction
from .indexed_dataset import DatasetReader


def collect_held_out_pairs(
    corpus_splits: Iterable[CorpusSplit],
) -> dict[Direction, set[tuple[str, str]]]:
    """Return the normalised valid and test sentence pairs of each language pair."""
    held_out = defaultdict[Direction, set[tuple[str, str]]](set)
    for corpus_split in corpus_splits:
        if corpus_split.split != "train":
            held_out[corpus_split.pair].update(corpus_split.iter_pairs())
    return held_out


def find_overlap(
    directory: DataDirectory, split: str, training_data: Path | None = None
) -> list[bool]:
    """Return, for each pair of `split`, whether the binarised training data contains that pair.

    `directory` is from `selfkd prepare`, and may be open in either direction. `training_data`
    is a directory with the same dictionaries, if `directory` does not hold the training pairs.
    """
    train_directory = replace(directory, path=training_data or directory.path)
    symbols = read_vocabulary(directory.get_dictionary_path(directory.source))
    tag_ids = [index for index, symbol in enumerate(symbols) if symbol in directory.tags.values()]
    held_out = _UntaggedPairs(directory, split, tag_ids)
    pairs = [held_out[index] for index in range(len(held_out))]
    unseen = set(pairs)
    # Without any shard, opening "train" raises the UserError.
    for shard in train_directory.list_training_shards() or ["train"]:
        train = _UntaggedPairs(train_directory, shard, tag_ids)
        # Only training pairs with the token counts of some held-out pair are read.
        is_candidate = np.isin(train.combine_sizes(), held_out.combine_sizes())
        for index in map(int, np.flatnonzero(is_candidate)):
            unseen.discard(train[index])
    return [pair not in unseen for pair in pairs]


class _UntaggedPairs:
    """The token bytes of the pairs of a split, without the tags that start their sources."""

    def __init__(self, directory: DataDirectory, split: str, tag_ids: list[int]) -> None:
        sources, targets = (
            DatasetReader(directory.find_dataset_prefix(split, side))
            for side in ("source", "target")
        )
        self._sources, self._targets = sources, targets
        self._has_tag = (
            np.isin(sources.get_first_tokens(), tag_ids)
            if tag_ids
            else np.zeros(len(sources), bool)
        )

    def __len__(self) -> int:
        return len(self._sources)

    def __getitem__(self, index: int) -> tuple[bytes, bytes]:
        source, target = (  # two directories may store their ids in different types
            np.frombuffer(dataset[index], dataset.dtype).astype(np.uint32)
            for dataset in (self._sources, self._targets)
        )
        return source[int(self._has_tag[index]) :].tobytes(), target.tobytes()

    def combine_sizes(self) -> np.ndarray:
        return (self._sources.sizes.astype(np.int64) - self._has_tag) << 32 | self._targets.sizes
