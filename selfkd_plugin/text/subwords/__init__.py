"""The subword model protocols, and the registry of backends."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

from .sentencepiece_bpe import ExternalSentencePiece, SentencePiece
from .subword_nmt_bpe import ExternalSubwordNmt, SubwordNmt
from .wordpiece import HEADER, WordPiece


class SubwordModel(Protocol):
    """Encodes normalised lines as subword pieces, and decodes them."""

    def encode(self, lines: Sequence[str]) -> list[list[str]]:
        """Return the pieces of each line."""

    def decode(self, pieces: Sequence[str]) -> str:
        """Return the line of text that `pieces` encode."""

    def get_word_starts(self, pieces: Sequence[str]) -> list[bool]:
        """Return, for each piece, whether it begins a word."""


class LearnedSubwordModel(SubwordModel, Protocol):
    """A model from `selfkd prepare`. It is lossless, and encodes each word independently."""

    symbols: Sequence[str]
    """Every piece that `encode` can return."""


class SubwordFormat(Protocol):
    """Loads the subword model of a data directory."""

    model_file: str

    def load(self, model_path: Path, dictionary_path: Path) -> LearnedSubwordModel:
        """Load the model at `model_path`. `dictionary_path` lists its symbols."""


class SubwordBackend(SubwordFormat, Protocol):
    """Also learns a subword model."""

    def learn(
        self, word_counts: Mapping[str, int], vocab_size: int, model_path: Path
    ) -> LearnedSubwordModel:
        """Learn at most `vocab_size` entries from `word_counts`, and write `model_path`."""


SUBWORD_BACKENDS: dict[str, SubwordBackend] = {
    "sentencepiece": SentencePiece,
    "subword-nmt": SubwordNmt,
}
WORDPIECE_BACKEND = "wordpiece"  # of `selfkd bert-teacher`, which selects from BERT's vocabulary
SUBWORD_FORMATS: dict[str, SubwordFormat] = {**SUBWORD_BACKENDS, WORDPIECE_BACKEND: WordPiece}
# The manifest's `subword` value, and the file name, of a user-supplied model in an export.
EXTERNAL_BACKEND, EXTERNAL_MODEL_FILE = "foreign", "subwords.model"


def detect_subword_backend(model_path: Path) -> str:
    """Return the key of SUBWORD_FORMATS for the format of `model_path`."""
    with model_path.open("rb") as stream:
        start = stream.read(len(HEADER))
    if start == HEADER.encode():
        return WORDPIECE_BACKEND
    # A SentencePiece model starts with the protobuf tag of its first piece, which is LF.
    return "sentencepiece" if start.startswith(b"\n") else "subword-nmt"


def load_external_model(model_path: Path) -> SubwordModel:
    """Load a user-supplied SentencePiece model or subword-nmt codes file."""
    return (
        ExternalSentencePiece
        if detect_subword_backend(model_path) == "sentencepiece"
        else ExternalSubwordNmt
    )(model_path)
