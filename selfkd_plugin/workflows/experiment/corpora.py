"""Read an experiment's corpora: raw text or an existing data directory, and named test sets."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from ...errors import UserError
from ...io.checksum import compute_checksum
from ...text.corpus import CorpusSplit
from ...text.corpus_stats import compute_split_stats
from ...text.data_directory import DataDirectory
from ...text.directions import Direction
from ...text.indexed_dataset import DatasetReader
from ...text.manifest import Manifest
from ...text.raw import CorpusArgument, CorpusSpec, RawText

_TEST_SET_NAME = re.compile(r"\w[\w.-]{0,59}")


@dataclass(frozen=True)
class PreparedData:
    """A directory of `selfkd prepare` or `fairseq-preprocess`, which is read in place."""

    path: str | Path
    source: str | None = None
    target: str | None = None
    test: CorpusArgument | None = None  # replaces the directory's test set

    def open_text(self) -> RawText:
        """Return the directory's splits as corpora. An omitted language is inferred."""
        path = Path(self.path)
        if ":" in str(path) or not path.is_dir():
            raise UserError(
                f"--data {path} must be one existing directory, with no ':' in its path"
            )
        manifest = Manifest.read(path)
        if manifest and manifest.language_pairs and not (self.source or self.target):
            pairs = [(source, target) for source, target in manifest.language_pairs]
            has_test = any(DataDirectory(path, *pair).has_split("test") for pair in pairs)
            return RawText(pairs, path, path, self.test or (path if has_test else None), True)
        data_dir = DataDirectory.open(path, self.source, self.target)
        for split in "train", "valid":
            if not data_dir.has_split(split):
                raise UserError(
                    f"--data {path} has no binarised {split} text for "
                    f"{data_dir.source}-{data_dir.target}"
                )
        valid, test = (
            CorpusSpec(path, tag=data_dir.read_split_tag(split)) for split in ("valid", "test")
        )
        own_test = test if data_dir.has_split("test") else None
        return RawText([(data_dir.source, data_dir.target)], path, valid, self.test or own_test)


@dataclass(frozen=True)
class Corpora:
    splits: list[CorpusSplit]
    checksums: dict[str, str]  # by the name of the split
    word_count: int  # of the training text, on both sides


def read_raw_corpora(text: RawText, subword_model: str | Path | None) -> Corpora:
    splits = text.load_splits(subword_model)
    stats = {split.name: compute_split_stats(split) for split in splits}
    word_count = sum(stats[split.name].word_count for split in splits if split.split == "train")
    return Corpora(splits, {name: stats[name].checksum for name in stats}, word_count)


def read_prepared_corpora(path: Path, text: RawText, subword_model: str | Path | None) -> Corpora:
    """Return valid and test as text. Training data is not decoded: its subwords count as words."""
    splits = [split for split in text.find_splits(subword_model) if split.split != "train"]
    checksums = {split.name: compute_split_stats(split).checksum for split in splits}
    prefixes = [prefix for pair in text.pairs for prefix in _list_training_prefixes(path, pair)]
    files = (Path(f"{prefix}.{suffix}") for prefix in prefixes for suffix in ("idx", "bin"))
    token_count = sum(int(DatasetReader(prefix).sizes.sum()) for prefix in prefixes)
    return Corpora(splits, checksums | {"train": compute_checksum(files)}, token_count)


def _list_training_prefixes(path: Path, pair: Direction) -> list[Path]:
    data_dir = DataDirectory(path, *pair)
    return [
        data_dir.find_dataset_prefix(shard, side)
        for shard in data_dir.list_training_shards()
        for side in ("source", "target")
    ]


def read_test_sets(
    text: RawText, test_sets: Mapping[str, CorpusArgument], subword_model: str | Path | None
) -> dict[str, Corpora]:
    """Read each named test set in the languages of `text`."""
    corpora, used_names = {}, {"valid", "test"}
    for name, corpus in test_sets.items():
        if not _TEST_SET_NAME.fullmatch(name) or name.casefold() in used_names:
            raise UserError(
                f"--test {name}=...: a name has 1 to 60 letters, digits, '_', '-' and '.', and "
                "must differ from 'valid', 'test' and the other names"
            )
        used_names.add(name.casefold())
        all_splits = replace(text, test=corpus).find_splits(subword_model)
        splits = [split for split in all_splits if split.split == "test"]
        checksums = {split.name: compute_split_stats(split).checksum for split in splits}
        corpora[name] = Corpora(splits, checksums, word_count=0)
    return corpora
