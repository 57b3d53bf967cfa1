"""A split of an existing data directory, decoded back to text."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from ..errors import UserError
from .corpus import Corpus, SentencePair, sample_mask
from .data_directory import DataDirectory
from .dictionary import CONTROL_TOKENS, UNK, read_vocabulary
from .directions import Direction
from .indexed_dataset import DatasetReader
from .manifest import Manifest
from .reading import read_pairs

_UNKNOWN_TEXT = "\ufffd"  # a literal `<unk>` would be encoded as ordinary text


def open_binarized_corpora(
    path: Path,
    split: str,
    pair: Direction,
    weight: float,
    tag: str | None,
    seed: int,
    subword_model: str | Path | None,
) -> list[Corpus]:
    """Return `split` of the data directory `path`, as one corpus for each shard and source tag.

    Untagged sources get `tag`. A `weight` below 1 is applied here, with `seed`, so that only the
    sample is decoded. `subword_model` is used if the directory has none.
    """
    manifest = Manifest.read(path)
    has_subwords = manifest is not None and manifest.subword
    data_dir = DataDirectory.open(path, *pair, None if has_subwords else subword_model)
    if not data_dir.has_split(split):
        raise UserError(f"--{split} {path} has no {split} text for {'-'.join(pair)}")
    if split != "train" and manifest:
        paths = tuple(data_dir.get_reference_path(split, language) for language in pair)
        is_decoded = manifest.has_tokenized_references
        return [Corpus(paths, partial(read_pairs, *paths), tag=tag, is_decoded=is_decoded)]
    corpora = []
    for shard in data_dir.list_training_shards() if split == "train" else [split]:
        source, target = (SideDecoder(data_dir, shard, side) for side in ("source", "target"))
        if len(source.dataset) != len(target.dataset):
            raise UserError(f"the two sides of {shard} in {path} differ in length")
        remaining = sample_mask(len(source.dataset), min(weight, 1), seed)
        masks: dict[str | None, np.ndarray] = {}
        for own_tag, symbol in data_dir.tags.items():
            masks[own_tag] = remaining & source.find_first_symbol(symbol)
            remaining &= ~masks[own_tag]
        for name, mask in (tag, remaining), *masks.items():
            if mask.any():
                iter_pairs = partial(_decode_pairs, source, target, np.flatnonzero(mask))
                corpora.append(Corpus((path,), iter_pairs, max(weight, 1), name, is_decoded=True))
    if not corpora:
        raise UserError(f"--weight {weight:g} selects no pair of {path}")
    return corpora


class SideDecoder:
    """Decodes the sentences of one side of a split, without their tags."""

    def __init__(self, data_dir: DataDirectory, split: str, side: str) -> None:
        self._prefix = data_dir.find_dataset_prefix(split, side)
        self.dataset = DatasetReader(self._prefix)
        self._subwords = data_dir.subwords()
        dictionary_path = data_dir.get_dictionary_path(getattr(data_dir, side))
        self._symbols = read_vocabulary(dictionary_path)
        omitted = {*CONTROL_TOKENS, *data_dir.tags.values()}
        self._pieces = ["" if symbol in omitted else symbol for symbol in self._symbols]
        self._pieces[UNK] = _UNKNOWN_TEXT

    def find_first_symbol(self, symbol: str) -> np.ndarray:
        """Return a mask of the sentences that start with `symbol`."""
        first_tokens = self.dataset.get_first_tokens()
        return first_tokens == (self._symbols.index(symbol) if symbol in self._symbols else -1)

    def decode(self, index: int) -> str:
        tokens = np.frombuffer(self.dataset[index], self.dataset.dtype).tolist()
        try:
            pieces = list(filter(None, map(self._pieces.__getitem__, tokens)))
        except IndexError as error:
            raise UserError(f"{self._prefix}.bin has tokens outside its dictionary") from error
        return self._subwords.decode(pieces)


def _decode_pairs(
    source: SideDecoder, target: SideDecoder, indices: np.ndarray
) -> Iterator[SentencePair]:
    for index in map(int, indices):
        yield source.decode(index), target.decode(index)
