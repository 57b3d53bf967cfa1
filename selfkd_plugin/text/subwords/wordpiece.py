"""BERT's word pieces, with the spaces that BERT's own tokeniser discards.

A symbol is a word piece without its `##`, after U+2581 if a space precedes it. So the symbols of a
line correspond one to one to BERT's tokens, and they decode as those of SentencePiece do.
"""

import re
import string
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path

from ...errors import UserError
from ..dictionary import read_symbols
from .alphabet import BYTE_PIECES, count_characters, encode_byte_pieces, join_pieces

HEADER = "#wordpiece\n"
_SPACE_MARKER, _CONTINUATION_PREFIX = "\u2581", "##"
_is_han_character = re.compile(
    "[\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff"
    "\U00020000-\U0002a6df\U0002a700-\U0002ceaf\U0002f800-\U0002fa1f]"
).fullmatch


class WordPiece:
    """Greedy longest-match segmentation, with byte fallback."""

    model_file = "wordpiece.vocab"

    def __init__(self, pieces: Collection[str], symbols: Sequence[str] = ()) -> None:
        """`pieces` are in BERT's spelling. `symbols`, if any, restrict what `encode` returns."""
        self.symbols = symbols
        self._pieces = frozenset(piece for piece in pieces if _SPACE_MARKER not in piece)
        self._symbols = frozenset(symbols)
        self._max_piece_length = max(map(len, self._pieces), default=0)

    @classmethod
    def select(
        cls, bert_pieces: Collection[str], word_counts: Mapping[str, int], model_path: Path
    ) -> "WordPiece":
        """Write `model_path`, with the `bert_pieces` that the words in `word_counts` need.

        A character that BERT lacks becomes a piece of its own.
        """
        characters = count_characters(word_counts)
        continuations = (_CONTINUATION_PREFIX + character for character in characters)
        unrestricted = cls({*bert_pieces, *characters, *continuations})
        pieces, symbols = set[str](), {_SPACE_MARKER, *BYTE_PIECES}
        for word in word_counts:
            word_symbols = list(unrestricted._encode_word(word))
            symbols.update(word_symbols)
            pieces.update(convert_to_bert_pieces(word_symbols))
        pieces &= unrestricted._pieces
        model_path.write_bytes("".join([HEADER, *(f"{p}\n" for p in sorted(pieces))]).encode())
        return cls(pieces, sorted(symbols))

    @classmethod
    def load(cls, model_path: Path, dictionary_path: Path) -> "WordPiece":
        text = model_path.read_bytes().decode(errors="replace")
        if not text.startswith(HEADER):
            raise UserError(f"{model_path} is not a word piece list from `selfkd bert-teacher`")
        return cls(text.removeprefix(HEADER).split(), read_symbols(dictionary_path))

    def encode(self, lines: Sequence[str]) -> list[list[str]]:
        return [[s for word in line.split() for s in self._encode_word(word)] for line in lines]

    def decode(self, pieces: Sequence[str]) -> str:
        return join_pieces(piece.replace(_SPACE_MARKER, " ") for piece in pieces)

    def get_word_starts(self, pieces: Sequence[str]) -> list[bool]:
        return [index == 0 or piece.startswith(_SPACE_MARKER) for index, piece in enumerate(pieces)]

    def _encode_word(self, word: str) -> Iterator[str]:
        marker = _SPACE_MARKER
        for segment in _split_standalone_characters(word):
            start = 0
            while start < len(segment):
                if match := self._find_longest_match(segment, start, marker):
                    yield marker + match
                    start += len(match)
                elif marker:  # the segment may still match without the space
                    yield marker
                else:
                    yield from encode_byte_pieces(segment[start])
                    start += 1
                marker = ""

    def _find_longest_match(self, segment: str, start: int, marker: str) -> str | None:
        prefix = _CONTINUATION_PREFIX if start else ""
        for end in range(min(len(segment), start + self._max_piece_length), start, -1):
            text = segment[start:end]
            is_allowed = not self._symbols or marker + text in self._symbols
            if is_allowed and prefix + text in self._pieces:
                return text
        return None


def convert_to_bert_pieces(symbols: Iterable[str]) -> Iterator[str]:
    """Yield each of one line's `symbols` in BERT's spelling, whether or not BERT has it."""
    is_inside_segment = False
    for symbol in symbols:
        text = symbol.removeprefix(_SPACE_MARKER)
        is_boundary = not text or _is_standalone(text[0])
        is_continuation = is_inside_segment and text == symbol and not is_boundary
        yield _CONTINUATION_PREFIX + text if is_continuation else text
        is_inside_segment = not is_boundary


@cache
def _is_standalone(character: str) -> bool:
    """Return whether BERT makes `character` a word of its own: punctuation, or Han."""
    is_punctuation = character in string.punctuation or unicodedata.category(character)[0] == "P"
    return is_punctuation or bool(_is_han_character(character))


def _split_standalone_characters(word: str) -> list[str]:
    return "".join(f" {c} " if _is_standalone(c) else c for c in word).split()
