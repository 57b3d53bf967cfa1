"""A parallel corpus that can be read repeatedly, and the corpora of one split."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

import numpy as np
from tqdm import tqdm

from ..errors import UserError
from .chunking import iter_chunks
from .directions import Direction

SentencePair = tuple[str, str]
PairReader = Callable[[], Iterator[SentencePair]]


@dataclass(frozen=True)
class Corpus:
    """Normalised sentence pairs, with the weight and the tag of `CorpusSpec`."""

    paths: tuple[Path, ...]
    """The files, or the data directory, that `iter_pairs` reads."""
    iter_pairs: PairReader
    weight: float = 1.0
    tag: str | None = None
    is_decoded: bool = False
    """Whether the pairs are a data directory's model text, with any tokeniser already applied."""

    @property
    def description(self) -> str:
        return " and ".join(map(str, self.paths))

    def make_no_text_error(self) -> UserError:
        verb = "contains" if len(self.paths) == 1 else "contain"
        return UserError(f"{self.description} {verb} no text")

    def iter_batches(
        self, description: str, total: int | None = None
    ) -> Iterator[list[SentencePair]]:
        """Yield the pairs in batches, with a progress bar if stderr is a terminal."""
        with tqdm(
            desc=description, total=total, unit=" pairs", unit_scale=True, leave=False, disable=None
        ) as progress:
            for batch in iter_chunks(self.iter_pairs(), 1024):
                yield batch
                progress.update(len(batch))


@dataclass(frozen=True)
class CorpusSplit:
    """One split of one language pair."""

    name: str  # `train`, or `train.de-en` in a multilingual corpus
    split: str
    pair: Direction
    corpora: Sequence[Corpus]
    removed_counts: Mapping[str, int] = field(default_factory=dict)
    """The pairs that --clean and --valid-size removed from `corpora`, by reason."""
    iter_removed: Callable[[], Iterator[str]] | None = None
    """Yields the pairs that --clean removed, as lines of a TSV file."""

    @property
    def name_suffix(self) -> str:
        return self.name.removeprefix(self.split)

    @property
    def description(self) -> str:
        return ", ".join(corpus.description for corpus in self.corpora)

    def iter_pairs(self) -> Iterator[SentencePair]:
        return chain.from_iterable(corpus.iter_pairs() for corpus in self.corpora)


def sample_mask(size: int, fraction: float, seed: int) -> np.ndarray:
    """Return a mask of `size` entries, of which a random `round(fraction * size)` are set."""
    mask = np.zeros(size, bool)
    mask[: round(fraction * size)] = True
    if 0 < fraction < 1:
        # Unlike Generator, RandomState gives the same sample in every version of numpy.
        np.random.RandomState(seed).shuffle(mask)
    return mask
