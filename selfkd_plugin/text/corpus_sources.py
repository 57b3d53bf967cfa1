"""Opening what --train, --valid or --test names: a prefix, a corpus file or a data directory."""

import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from ..errors import UserError
from .binarized_corpus import open_binarized_corpora
from .corpus import Corpus, PairReader, SentencePair
from .data_directory import DataDirectory
from .directions import Direction
from .formats import is_corpus_file, read_corpus_pairs
from .reading import COMPRESSION_SUFFIXES, read_pairs
from .spooling import SpooledLines

logger = logging.getLogger(__name__)

MAX_WEIGHT = 1000


@dataclass(frozen=True)
class CorpusSpec:
    """A prefix of files PREFIX.LANG, a corpus file or a data directory, and its options."""

    path: str | Path
    weight: float = 1.0
    """Copies of each training pair. The fractional part selects a seeded sample."""
    tag: str | None = None
    """The name of a reserved token that starts each source."""
    columns: tuple[str, str] | None = None
    """The source and the target column of a corpus file."""

    def __post_init__(self) -> None:
        if not 0 < self.weight <= MAX_WEIGHT:
            raise UserError(f"--weight must be > 0 and <= {MAX_WEIGHT}, got {self.weight:g}")
        if self.tag is not None and not re.fullmatch(r"\w[\w-]*", self.tag):
            raise UserError(f"--tag {self.tag!r} may contain only letters, digits, '_' and '-'")


def list_side_files(prefix: str | Path, language: str) -> list[Path]:
    """Return the existing files PREFIX.LANG, the uncompressed one first."""
    paths = (Path(f"{prefix}.{language}{suffix}") for suffix in ("", *COMPRESSION_SUFFIXES))
    return [path for path in paths if path.is_file()]


def get_corpus_kind(path: str | Path, pair: Direction) -> str:
    """Return "prefix", "file" or "directory". A path that matches nothing counts as a prefix."""
    if all(list_side_files(path, language) for language in pair):
        return "prefix"
    path = Path(path)
    if path.is_dir():
        return "directory" if any(path.glob("dict.*.txt")) else "prefix"
    uncompressed = path.with_suffix("") if path.suffix in COMPRESSION_SUFFIXES else path
    if not path.exists():
        return "prefix"
    # A path with a language suffix, such as `train.de`, is one side of a prefix.
    is_one_side = uncompressed.suffix[1:] in pair
    return "prefix" if is_one_side else "file"


def contains_pair(path: str | Path, split: str, pair: Direction, any_side: bool) -> bool:
    """Return whether `path` has text for `pair`. With `any_side`, one file of a prefix suffices."""
    kind = get_corpus_kind(path, pair)
    if kind == "directory":
        return DataDirectory(Path(path), *pair).has_split(split)
    combine = any if any_side else all
    return kind == "file" or combine(list_side_files(path, language) for language in pair)


def open_corpora(
    spec: CorpusSpec, split: str, pair: Direction, seed: int, subword_model: str | Path | None
) -> list[Corpus]:
    """Open `spec` without reading its text. Only a data directory gives several corpora.

    `seed` and `subword_model` are those of `open_binarized_corpora`.
    """
    kind = get_corpus_kind(spec.path, pair)
    path = Path(spec.path)
    if kind == "file":
        return [Corpus((path,), _open_corpus_file(path, pair, spec.columns), spec.weight, spec.tag)]
    if spec.columns:
        raise UserError(f"--columns {' '.join(spec.columns)} needs a corpus file, got {spec.path}")
    if kind == "directory":
        return open_binarized_corpora(path, split, pair, spec.weight, spec.tag, seed, subword_model)
    paths = tuple(_find_side_file(spec.path, language) for language in pair)
    return [Corpus(paths, partial(read_pairs, *paths), spec.weight, spec.tag)]


def _open_corpus_file(path: Path, pair: Direction, columns: tuple[str, str] | None) -> PairReader:
    """Return a reader that parses `path` once, and replays the pairs from a temporary file."""

    @cache
    def spool_pairs() -> SpooledLines:
        # Normalised text contains no tab.
        return SpooledLines(map("\t".join, read_corpus_pairs(path, *pair, columns)))

    def iter_pairs() -> Iterator[SentencePair]:
        for line in spool_pairs():
            source, _, target = line.partition("\t")
            yield source, target

    return iter_pairs


def _find_side_file(prefix: str | Path, language: str) -> Path:
    paths = list_side_files(prefix, language)
    if not paths and is_corpus_file(prefix) and not Path(prefix).exists():
        raise UserError(f"the corpus file {prefix} does not exist")
    if not paths:
        raise UserError(
            f"found neither {prefix}.{language} nor {prefix}.{language}.gz; pass the path without "
            f"the suffix .{language}, an existing corpus file or a data directory"
        )
    if len(paths) > 1:
        logger.warning("reading %s, not %s", paths[0], paths[1])
    return paths[0]
