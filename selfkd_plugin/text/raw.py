"""The raw corpora of one or more language pairs, each with up to three splits."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ..errors import UserError
from .corpus import Corpus, CorpusSplit
from .corpus_sources import CorpusSpec as CorpusSpec
from .corpus_sources import contains_pair, open_corpora
from .directions import Direction, format_directions, parse_pair
from .selection import select_pairs

logger = logging.getLogger(__name__)

DEFAULT_SEED = 1

CorpusArgument = str | Path | CorpusSpec


@dataclass(frozen=True)
class RawText:
    """The corpora of each split. If `multilingual`, `{pair}` in a path expands to each pair."""

    pairs: Sequence[Direction]
    train: CorpusArgument | Sequence[CorpusArgument]
    valid: CorpusArgument | None = None
    test: CorpusArgument | None = None
    multilingual: bool = False
    valid_size: int | None = None
    """The number of pairs to hold out from the first training corpus, instead of `valid`."""
    clean: bool = False
    """Remove duplicates, untranslated copies and extreme length ratios from the training pairs."""
    seed: int | None = None
    """The seed of `valid_size` and of fractional weights."""

    def __post_init__(self) -> None:
        self._check_languages()
        self._check_options()

    def _check_languages(self) -> None:
        for source, target in self.pairs:
            for language in source, target:
                if not re.fullmatch(r"[\w-]+", language):
                    raise UserError(
                        f"language {language!r} may contain only letters, digits, '_' and '-'"
                    )
            if source == target:
                raise UserError(f"source and target are both {source!r}; they must differ")
        if len(set(map(frozenset, self.pairs))) < len(self.pairs):
            raise UserError(
                f"{format_directions(self.pairs)} names a pair twice; each serves both directions"
            )

    def _check_options(self) -> None:
        train, held_out = self.get_specs("train"), self.get_specs("valid") + self.get_specs("test")
        if not train:
            raise UserError("--train must name at least one corpus")
        if (self.valid is None) == (self.valid_size is None):
            raise UserError("exactly one of --valid and --valid-size is required")
        if self.valid_size is not None and self.valid_size < 1:
            raise UserError(f"--valid-size must be >= 1, got {self.valid_size}")
        if self.seed is not None and not 0 <= self.seed < 2**32:
            raise UserError(f"--data-seed must be from 0 to {2**32 - 1}, got {self.seed}")
        for spec in held_out:
            if spec.weight != 1:
                raise UserError(f"--weight {spec.weight:g} must follow a --train, not {spec.path}")
        if self.multilingual and (tags := [spec.tag for spec in train + held_out if spec.tag]):
            raise UserError(
                f"--tag {tags[0]} cannot be combined with --pairs, whose sources are also targets"
            )

    @classmethod
    def from_pairs(
        cls,
        pairs: Sequence[str],
        train: CorpusArgument | Sequence[CorpusArgument],
        valid: CorpusArgument,
        test: CorpusArgument | None = None,
    ) -> "RawText":
        return cls([parse_pair(pair) for pair in pairs], train, valid, test, multilingual=True)

    @classmethod
    def from_opus100(cls, root: str | Path, pairs: Sequence[str] | None = None) -> "RawText":
        """Find the OPUS-100 corpora in `root`, the `supervised` directory or an ancestor of it."""
        subdirectories = "opus-100-corpus/v1.0/supervised", "v1.0/supervised", "supervised", ""
        for directory in (Path(root) / name for name in subdirectories):
            if available_pairs := sorted(
                {file.parent.name for file in directory.glob("*/opus.*-train.*")}
            ):
                splits = (
                    f"{directory}/{{pair}}/opus.{{pair}}-{split}"
                    for split in ("train", "dev", "test")
                )
                return cls.from_pairs(pairs or available_pairs, *splits)
        raise UserError(f"{root} has no files like supervised/de-en/opus.de-en-train.de")

    @property
    def languages(self) -> list[str]:
        """Each language once, starting with the first pair."""
        return list(dict.fromkeys(language for pair in self.pairs for language in pair))

    @property
    def effective_seed(self) -> int:
        return DEFAULT_SEED if self.seed is None else self.seed

    @property
    def uses_seed(self) -> bool:
        return bool(self.valid_size) or any(spec.weight % 1 for spec in self.get_specs("train"))

    @property
    def settings(self) -> dict[str, object]:
        """The options that select training pairs, by flag name. Defaults are omitted."""
        weights = [float(spec.weight) for spec in self.get_specs("train")]
        tags = [spec.tag for spec in self.get_specs("train")]
        settings = {
            "weight": set(weights) != {1} and weights,
            "tag": any(tags) and tags,
            "valid_size": self.valid_size,
            "clean": self.clean,
        }
        seed = {"data_seed": self.effective_seed} if self.uses_seed else {}
        return {**{name: value for name, value in settings.items() if value}, **seed}

    def get_specs(self, split: str) -> list[CorpusSpec]:
        """Return the corpora that were given for `split`."""
        value = getattr(self, split)
        values = [value] if isinstance(value, CorpusArgument) else value or []
        return [item if isinstance(item, CorpusSpec) else CorpusSpec(item) for item in values]

    def find_splits(self, subword_model: str | Path | None = None) -> list[CorpusSplit]:
        """Find the corpora. Valid and test come first, so that their errors appear early.

        `subword_model` decodes a corpus that is a data directory without one.
        """
        return [
            corpus_split
            for split in ("valid", "test", "train")
            for corpus_split in self._find_split_corpora(split, subword_model)
        ]

    def load_splits(self, subword_model: str | Path | None = None) -> list[CorpusSplit]:
        """Return `find_splits()`, with `clean` and `valid_size` applied to the training pairs."""
        splits = []
        for corpus_split in self.find_splits(subword_model):
            if corpus_split.split == "train" and (self.clean or self.valid_size):
                splits += select_pairs(
                    corpus_split, self.clean, self.valid_size, self.effective_seed
                )
            else:
                splits.append(corpus_split)
        return splits

    def _find_split_corpora(
        self, split: str, subword_model: str | Path | None
    ) -> list[CorpusSplit]:
        specs = self.get_specs(split)
        corpora: dict[Direction, list[Corpus]] = {pair: [] for pair in self.pairs}
        for spec in specs:
            # The only training corpus must have every pair.
            requires_all = not self.multilingual or (split == "train" and len(specs) == 1)
            for pair in self.pairs if requires_all else self._list_available_pairs(spec, split):
                corpora[pair] += open_corpora(
                    self._expand_path(spec, pair), split, pair, self.effective_seed, subword_model
                )
        if specs and (missing_pairs := [pair for pair in self.pairs if not corpora[pair]]):
            if split == "train":
                raise UserError(f"no --train corpus has {format_directions(missing_pairs)}")
            logger.info("no %s text for %s", split, format_directions(missing_pairs))
        return [
            CorpusSplit(
                f"{split}.{'-'.join(pair)}" if self.multilingual else split, split, pair, found
            )
            for pair, found in corpora.items()
            if found
        ]

    def _list_available_pairs(self, spec: CorpusSpec, split: str) -> Sequence[Direction]:
        """Return the pairs that `spec` has; if none, all pairs, so that opening one raises."""
        # Pairs that share a prefix also share files, so one existing side is not an error.
        any_side = "{pair}" in str(spec.path)
        return [
            pair
            for pair in self.pairs
            if contains_pair(self._expand_path(spec, pair).path, split, pair, any_side)
        ] or self.pairs

    def _expand_path(self, spec: CorpusSpec, pair: Direction) -> CorpusSpec:
        if not self.multilingual:
            return spec
        return replace(spec, path=str(spec.path).replace("{pair}", "-".join(pair)))


def list_input_files(corpus_splits: Sequence[CorpusSplit]) -> list[Path]:
    """Return the files and the data directories that `corpus_splits` read."""
    return [path for split in corpus_splits for corpus in split.corpora for path in corpus.paths]
