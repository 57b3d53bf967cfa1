"""The SentencePiece backend."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path

from ...errors import UserError
from ..dictionary import CONTROL_TOKENS
from ..reading import normalize_line
from .alphabet import (
    BYTE_PIECES,
    choose_alphabet,
    encode_byte_pieces,
    join_pieces,
    split_word_counts,
)

_SPACE_MARKER = "\u2581"
_UNKNOWN_MARKER = "\u2585"  # The trainer skips any text that contains this reserved character.
_DUMMY_WORD = "."  # The trainer fails on empty input.
# SentencePiece reads a literal U+2581 as a space. A control character, which normalised text never
# contains, is the placeholder for it; its byte piece is then replaced by those of U+2581.
_PLACEHOLDER = "\x01"
_PLACEHOLDER_PIECE = BYTE_PIECES[ord(_PLACEHOLDER)]


class ExternalSentencePiece:
    """A user-supplied SentencePiece model. Equivalent to `spm_encode` and `spm_decode`."""

    def __init__(self, model_path: Path) -> None:
        import sentencepiece

        try:
            self._processor = sentencepiece.SentencePieceProcessor()
            self._processor.LoadFromSerializedProto(model_path.read_bytes())
            # A piece that is not UTF-8 fails here.
            self._pieces = self._processor.id_to_piece([*range(self._processor.get_piece_size())])
        except (RuntimeError, ValueError) as error:
            raise UserError(f"{model_path} is not a valid SentencePiece model") from error

    def encode(self, lines: Sequence[str]) -> list[list[str]]:
        return self._processor.encode(list(lines), out_type=str) if lines else []

    def decode(self, pieces: Sequence[str]) -> str:
        return normalize_line(self._processor.decode(list(pieces))) if pieces else ""

    def get_word_starts(self, pieces: Sequence[str]) -> list[bool]:
        return [index == 0 or piece.startswith(_SPACE_MARKER) for index, piece in enumerate(pieces)]


class SentencePiece(ExternalSentencePiece):
    """A lossless BPE model: it has byte fallback and the identity normalisation rule."""

    model_file = "sentencepiece.model"

    def __init__(self, model_path: Path) -> None:
        super().__init__(model_path)
        self.symbols: Sequence[str] = self._pieces[len(CONTROL_TOKENS) :]

    @classmethod
    def learn(
        cls, word_counts: Mapping[str, int], vocab_size: int, model_path: Path
    ) -> "SentencePiece":
        import sentencepiece

        capacity = (
            vocab_size - len(CONTROL_TOKENS) - len(BYTE_PIECES) - len(_SPACE_MARKER + _DUMMY_WORD)
        )
        _, rare_characters = choose_alphabet(word_counts, capacity)
        chunk_counts = split_word_counts(
            word_counts, [*rare_characters, _SPACE_MARKER, _UNKNOWN_MARKER]
        )
        chunk_counts[_DUMMY_WORD] += 1
        serialized = io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=(f"{chunk}\t{count}" for chunk, count in chunk_counts.items()),
            input_format="tsv",
            model_writer=serialized,
            model_type="bpe",
            vocab_size=vocab_size,
            hard_vocab_limit=False,
            character_coverage=1.0,
            byte_fallback=True,
            normalization_rule_name="identity",
            bos_id=0,
            pad_id=1,
            eos_id=2,
            unk_id=3,
            num_threads=1,
            minloglevel=2,
        )
        model_path.write_bytes(serialized.getvalue())
        return cls(model_path)

    @classmethod
    def load(cls, model_path: Path, dictionary_path: Path) -> "SentencePiece":
        return cls(model_path)

    def encode(self, lines: Sequence[str]) -> list[list[str]]:
        encoded = super().encode([line.replace(_SPACE_MARKER, _PLACEHOLDER) for line in lines])
        return [
            _replace_placeholders(pieces) if _SPACE_MARKER in line else pieces
            for line, pieces in zip(lines, encoded, strict=True)
        ]

    def decode(self, pieces: Sequence[str]) -> str:
        return join_pieces(piece.replace(_SPACE_MARKER, " ") for piece in pieces)


def _replace_placeholders(pieces: list[str]) -> list[str]:
    byte_pieces = encode_byte_pieces(_SPACE_MARKER)
    return [
        part
        for piece in pieces
        for part in (byte_pieces if piece == _PLACEHOLDER_PIECE else [piece])
    ]
