"""The subword-nmt backend. The suffix `@@` marks each piece of a word except the last."""

import io
from collections.abc import Mapping, Sequence
from contextlib import redirect_stderr
from itertools import islice
from pathlib import Path

from ...errors import UserError
from ..dictionary import CONTROL_TOKENS, read_symbols
from ..reading import normalize_line
from .alphabet import (
    BYTE_PIECES,
    choose_alphabet,
    encode_byte_pieces,
    join_pieces,
    split_long_word,
    split_word_counts,
)
from .bpe_merges import WORD_END, MergeLearner, apply_merges

_SEPARATOR = "@@"
_HEADER = "#version: 0.2\n"
# The library cannot load codes without a merge. This one never applies.
_NO_OP_MERGE = ".</w> .</w>\n"
_MAX_LIBRARY_WORD_LENGTH = 16  # The library takes quadratic time, and is slower above this.
_MAX_CACHED_WORDS = 200_000
# Bytes always continue their word, and a space ends a word whose last character is in bytes.
_SPACE_PIECE = BYTE_PIECES[ord(" ")]
_FALLBACK_PIECES = (*(piece + _SEPARATOR for piece in BYTE_PIECES), _SPACE_PIECE)
# With these in no merge, text cannot be encoded as a control token, a byte piece or a final `@@`.
_UNMERGEABLE_CHARACTERS = "<@"


class ExternalSubwordNmt:
    """User-supplied subword-nmt codes. Equivalent to `subword-nmt apply-bpe`."""

    def __init__(self, model_path: Path) -> None:
        from subword_nmt.apply_bpe import BPE

        try:
            # The library reports bad codes by printing and exiting.
            with model_path.open(encoding="utf-8-sig") as codes, redirect_stderr(io.StringIO()):
                self._bpe = BPE(io.StringIO(codes.read()))
        except (SystemExit, ValueError) as error:
            raise UserError(
                f"{model_path} is neither a SentencePiece model nor subword-nmt codes, "
                "which are UTF-8 text with two subwords a line"
            ) from error
        if self._bpe.version not in ((0, 1), (0, 2)):
            raise UserError(
                f"{model_path} has unsupported version {self._bpe.version}; expected 0.1 or 0.2"
            )

    def encode(self, lines: Sequence[str]) -> list[list[str]]:
        if len(self._bpe.cache) > _MAX_CACHED_WORDS:
            self._bpe.cache.clear()
        return [
            [piece for word in line.split() for piece in self._encode_word(word)] for line in lines
        ]

    def decode(self, pieces: Sequence[str]) -> str:
        return normalize_line(f"{' '.join(pieces)} ".replace(f"{_SEPARATOR} ", ""))

    def get_word_starts(self, pieces: Sequence[str]) -> list[bool]:
        return [
            index == 0 or not pieces[index - 1].endswith(_SEPARATOR) for index in range(len(pieces))
        ]

    def _encode_word(self, word: str) -> list[str]:
        if len(word) > _MAX_LIBRARY_WORD_LENGTH and word not in self._bpe.cache:
            self._bpe.cache[word] = self._segment_long_word(word)
        return self._bpe.segment_tokens([word])

    def _segment_long_word(self, word: str) -> Sequence[str]:
        """Return the same segments as `subword_nmt.apply_bpe.encode`, in O(n log n) time."""
        from subword_nmt.apply_bpe import check_vocab_and_split

        bpe = self._bpe
        symbols = [*word, WORD_END] if bpe.version == (0, 1) else [*word[:-1], word[-1] + WORD_END]
        *segments, last = apply_merges(symbols, bpe.bpe_codes)
        segments += [last.removesuffix(WORD_END)] * (last != WORD_END)
        if not bpe.vocab:
            return segments
        return check_vocab_and_split(segments, bpe.bpe_codes_reverse, bpe.vocab, _SEPARATOR)


class SubwordNmt(ExternalSubwordNmt):
    """Codes with a closed vocabulary. Other pieces are split further, down to byte pieces."""

    model_file = "bpe.codes"

    def __init__(self, model_path: Path, symbols: Sequence[str]) -> None:
        super().__init__(model_path)
        self.symbols = symbols
        self._vocabulary = self._bpe.vocab = frozenset(symbols)

    @classmethod
    def learn(
        cls, word_counts: Mapping[str, int], vocab_size: int, model_path: Path
    ) -> "SubwordNmt":
        capacity = vocab_size - len(CONTROL_TOKENS) - len(_FALLBACK_PIECES)
        # A character takes two entries: at the end of a word, and before it.
        alphabet, rare_characters = choose_alphabet(word_counts, capacity // 2)
        chunk_counts = split_word_counts(word_counts, [*rare_characters, *_UNMERGEABLE_CHARACTERS])
        learner = MergeLearner(chunk_counts)
        merges = islice(learner.learn_merges(), capacity - 2 * len(alphabet))
        codes = "".join(f"{left} {right}\n" for left, right in merges)
        model_path.write_bytes((_HEADER + (codes or _NO_OP_MERGE)).encode())
        symbols = {
            symbol.removesuffix(WORD_END) if symbol.endswith(WORD_END) else symbol + _SEPARATOR
            for symbol in learner.collect_symbols()
        }
        symbols.update(character + suffix for character in alphabet for suffix in ("", _SEPARATOR))
        return cls(model_path, [*sorted(symbols), *_FALLBACK_PIECES])

    @classmethod
    def load(cls, model_path: Path, dictionary_path: Path) -> "SubwordNmt":
        return cls(model_path, read_symbols(dictionary_path))

    def decode(self, pieces: Sequence[str]) -> str:
        parts = []
        for piece in pieces:
            parts += (
                [piece.removesuffix(_SEPARATOR)] if piece.endswith(_SEPARATOR) else [piece, " "]
            )
        return join_pieces(parts)

    def _encode_word(self, word: str) -> list[str]:
        pieces: list[str] = []
        for chunk in split_long_word(word):
            if pieces:
                pieces[-1] += _SEPARATOR
            pieces += super()._encode_word(chunk)
        if self._vocabulary.issuperset(pieces):
            return pieces
        return [part for piece in pieces for part in self._apply_byte_fallback(piece)]

    def _apply_byte_fallback(self, piece: str) -> list[str]:
        if piece in self._vocabulary:
            return [piece]
        terminator = [] if piece.endswith(_SEPARATOR) else [_SPACE_PIECE]
        return [
            byte + _SEPARATOR for byte in encode_byte_pieces(piece.removesuffix(_SEPARATOR))
        ] + terminator
