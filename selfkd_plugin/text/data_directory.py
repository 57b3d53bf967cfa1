"""A data directory from `selfkd prepare` or `fairseq-preprocess`."""

import os
import re
from dataclasses import dataclass, replace
from itertools import count, takewhile
from pathlib import Path

from ..errors import UserError
from .dictionary import read_vocabulary
from .directions import Direction
from .indexed_dataset import DatasetReader
from .manifest import Manifest
from .subwords import (
    EXTERNAL_BACKEND,
    EXTERNAL_MODEL_FILE,
    SUBWORD_FORMATS,
    SubwordModel,
    load_external_model,
)
from .tags import TAGS_KEY


@dataclass(frozen=True)
class DataDirectory:
    """The languages of a data directory, and the paths of its files."""

    path: Path
    source: str
    target: str
    manifest: Manifest | None = None
    subword_model: Path | None = None
    """A user-supplied model or codes file, for a directory without a manifest."""

    @classmethod
    def open(
        cls,
        path: str | Path,
        source: str | None = None,
        target: str | None = None,
        subword_model: str | Path | None = None,
    ) -> "DataDirectory":
        """Open `path`. An omitted language is inferred from the manifest or the file names."""
        path = Path(path)
        if not path.is_dir():
            raise UserError(
                f"{path} is not a directory; create a data directory with `selfkd prepare`"
            )
        manifest = Manifest.read(path)
        if manifest and manifest.subword and subword_model:
            raise UserError(f"{path} has a subword model; omit --subword-model {subword_model}")
        if not (source and target):
            source, target = _infer_languages(path, manifest, source, target)
        data_dir = cls(
            path, source, target, manifest, Path(subword_model) if subword_model else None
        )
        for language in (source, target):
            if not data_dir.get_dictionary_path(language).is_file():
                raise UserError(
                    f"{path} has no dictionary {data_dir.get_dictionary_path(language).name}"
                )
        return data_dir

    def subwords(self) -> SubwordModel:
        """Load the subword model."""
        if self.subword_model:
            return load_external_model(self.subword_model)
        if self.manifest is None or not self.manifest.subword:
            raise UserError(
                f"{self.path} was not created by `selfkd prepare`, so pass the SentencePiece model "
                "or subword-nmt codes of its text with --subword-model"
            )
        if self.manifest.subword == EXTERNAL_BACKEND:
            return load_external_model(self.path / EXTERNAL_MODEL_FILE)
        if self.manifest.subword not in SUBWORD_FORMATS:
            raise UserError(f"{self.path} has an unknown subword method, {self.manifest.subword}")
        backend = SUBWORD_FORMATS[self.manifest.subword]
        return backend.load(self.path / backend.model_file, self.get_dictionary_path(self.source))

    @property
    def has_byte_fallback(self) -> bool:
        """Whether the subword model is from `selfkd prepare`, and so never produces <unk>."""
        return self.manifest is not None and self.manifest.subword in SUBWORD_FORMATS

    @property
    def tags(self) -> dict[str, str]:
        """The dictionary symbol of each source tag, by name."""
        return self.manifest.settings.get(TAGS_KEY, {}) if self.manifest else {}

    def get_tag_symbol(self, name: str) -> str:
        """Return the symbol that starts a source with the tag `name`."""
        if name not in self.tags:
            known = ", ".join(self.tags) or "none"
            raise UserError(f"--tag {name} is not a tag of {self.path}, which has {known}")
        return self.tags[name]

    def read_split_tag(self, split: str) -> str | None:
        """Return the name of the tag that starts the sources of the valid or test set, if any."""
        if not (self.tags and self.has_split(split)):
            return None
        token = DatasetReader(self.find_dataset_prefix(split, "source")).get_first_tokens()[0]
        symbol = read_vocabulary(self.get_dictionary_path(self.source))[token]
        return next((name for name in self.tags if self.tags[name] == symbol), None)

    def get_dictionary_path(self, lang: str) -> Path:
        return self.path / f"dict.{lang}.txt"

    @property
    def teacher_logits_path(self) -> Path:
        """The file that `selfkd bert-teacher` writes for this direction."""
        return self.path / f"teacher_logits.{self.source}-{self.target}.npy"

    def get_dataset_prefix(self, split: str, lang: str) -> Path:
        """Return the path of one side of `split`, without the suffix `.bin` or `.idx`."""
        return self.path / f"{split}.{self.source}-{self.target}.{lang}"

    def has_split(self, split: str) -> bool:
        return any(
            Path(f"{prefix}.idx").is_file()
            for prefix in self._get_candidate_prefixes(split, self.source)
        )

    def list_training_shards(self) -> list[str]:
        """Return the splits that fairseq trains on: train, train1 and so on, up to a gap."""
        names = (f"train{index or ''}" for index in count())
        return list(takewhile(self.has_split, names))

    def find_dataset_prefix(self, split: str, side: str) -> Path:
        """Find the "source" or "target" side of a split, in whichever direction it was written."""
        lang = getattr(self, side)
        for prefix in self._get_candidate_prefixes(split, lang):
            if Path(f"{prefix}.idx").is_file():
                return prefix
        raise UserError(f"{self.path} has no binarised {split} text in {lang}")

    def _get_candidate_prefixes(self, split: str, lang: str) -> list[Path]:
        reversed_dir = replace(self, source=self.target, target=self.source)
        return [data_dir.get_dataset_prefix(split, lang) for data_dir in (self, reversed_dir)]

    def get_reference_path(self, split: str, lang: str | None = None) -> Path:
        """Return the path of the raw text of `split` in `lang`, by default the target language."""
        if self.manifest and self.manifest.language_pairs:
            split = self.find_dataset_prefix(split, "source").stem  # e.g. test.de-en
        return self.path / f"reference.{split}.{lang or self.target}"


def check_data_path(out: Path) -> None:
    """Raise UserError if `out` contains the separator of fairseq's list of data directories."""
    if os.pathsep in str(out):
        raise UserError(
            f"fairseq would split the path {out} at {os.pathsep!r}; choose another --out"
        )


def get_hypothesis_filename(split: str, direction: Direction | None) -> str:
    """Return the hypothesis file name for `split`. `direction` is None for a bilingual model."""
    return f"{split}.{'-'.join(direction)}.hyp" if direction else f"{split}.hyp"


def find_language_pairs(path: Path) -> set[Direction]:
    """Return the language pairs in the file names of the directory `path`."""
    matches = (re.match(r"[^.]+\.([^.-]+)-([^.-]+)\.[^.]", file.name) for file in path.iterdir())
    return {(match[1], match[2]) for match in matches if match}


def _infer_languages(
    path: Path, manifest: Manifest | None, source: str | None, target: str | None
) -> tuple[str, str]:
    is_bilingual = manifest and not manifest.language_pairs
    pairs = (
        {(manifest.source, manifest.target)}
        if manifest and is_bilingual
        else find_language_pairs(path)
    )

    def filter_pairs(candidates: set[tuple[str, str]]) -> list[tuple[str, str]]:
        return [
            pair for pair in candidates if source in (None, pair[0]) and target in (None, pair[1])
        ]

    # fairseq reads a data directory in either direction.
    matching_pairs = filter_pairs(pairs) or filter_pairs(
        {(second, first) for first, second in pairs}
    )
    if len(matching_pairs) != 1:
        available = ", ".join(sorted("-".join(pair) for pair in pairs)) or "no binarised text"
        raise UserError(f"cannot infer the languages: {path} contains {available}; pass -s and -t")
    return matching_pairs[0]
