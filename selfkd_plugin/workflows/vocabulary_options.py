"""The options that choose between learning a vocabulary and reusing one."""

from dataclasses import dataclass
from pathlib import Path

from ..errors import UserError
from ..text.corpus_sources import get_corpus_kind
from ..text.manifest import MOSES_KEY
from ..text.raw import RawText
from ..text.subwords import SUBWORD_BACKENDS
from ..text.subwords.alphabet import MIN_VOCAB_SIZE
from .vocabulary_reuse import ReusedVocabulary

_DEFAULT_BACKEND, _DEFAULT_VOCAB_SIZE, _MAX_VOCAB_SIZE = "sentencepiece", 8000, 1_000_000


@dataclass(frozen=True)
class VocabularyOptions:
    """The flags of the same names. None is a flag that was not given."""

    subword: str | None = None
    vocab_size: int | None = None
    vocab_from: str | Path | None = None
    subword_model: str | Path | None = None
    moses: bool | None = None

    def __post_init__(self) -> None:
        for flag, value in ("--subword", self.subword), ("--vocab-size", self.vocab_size):
            if self.vocab_from and value is not None:
                raise UserError(
                    f"{flag} {value} cannot be combined with --vocab-from {self.vocab_from}"
                )
        if self.backend not in SUBWORD_BACKENDS:
            raise UserError(
                f"--subword must be {' or '.join(SUBWORD_BACKENDS)}, got {self.subword!r}"
            )
        if not MIN_VOCAB_SIZE <= self.size <= _MAX_VOCAB_SIZE:
            raise UserError(
                f"--vocab-size must be from {MIN_VOCAB_SIZE} (256 entries are bytes) "
                f"to {_MAX_VOCAB_SIZE}, got {self.size}"
            )

    @property
    def backend(self) -> str:
        return _DEFAULT_BACKEND if self.subword is None else self.subword

    @property
    def size(self) -> int:
        return _DEFAULT_VOCAB_SIZE if self.vocab_size is None else self.vocab_size

    @property
    def moses_settings(self) -> dict[str, object]:
        """The manifest's record of `moses` for a learned vocabulary, whose text is not changed."""
        return {MOSES_KEY: True} if self.moses else {}

    def open_reused(self, text: RawText) -> ReusedVocabulary | None:
        """Open `vocab_from` for the languages of `text`, if it is set."""
        if self.vocab_from:
            return ReusedVocabulary(self.vocab_from, text.languages, self.subword_model, self.moses)
        specs = (spec for split in ("train", "valid", "test") for spec in text.get_specs(split))
        kinds = (get_corpus_kind(spec.path, text.pairs[0]) for spec in specs)
        if self.subword_model and "directory" not in kinds:
            raise UserError(
                f"--subword-model {self.subword_model} needs --vocab-from, "
                "or a data directory as a corpus"
            )
        return None
