"""The alphabet of a subword model, and the byte fallback for characters outside it."""

from collections import Counter
from collections.abc import Iterable, Mapping

from ..reading import normalize_line

BYTE_PIECES = tuple(f"<0x{byte:02X}>" for byte in range(256))
MIN_VOCAB_SIZE = 300
"""Enough entries for the control tokens, the 256 byte pieces and a small alphabet."""

MAX_WORD_CHARACTERS = 256
"""Longer words are merged in chunks, because the cost is quadratic in a word's length."""

_BYTES_BY_PIECE = {piece: bytes([byte]) for byte, piece in enumerate(BYTE_PIECES)}


def encode_byte_pieces(text: str) -> list[str]:
    """Return one byte piece for each UTF-8 byte of `text`."""
    return [BYTE_PIECES[byte] for byte in text.encode()]


def join_pieces(pieces: Iterable[str]) -> str:
    """Join text and byte pieces into a normalised line. Invalid UTF-8 becomes U+FFFD."""
    encoded = b"".join(_BYTES_BY_PIECE.get(piece) or piece.encode() for piece in pieces)
    return normalize_line(encoded.decode(errors="replace"))


def count_characters(word_counts: Mapping[str, int]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for word, count in word_counts.items():
        for character in word:
            counts[character] += count
    return counts


def choose_alphabet(word_counts: Mapping[str, int], capacity: int) -> tuple[list[str], list[str]]:
    """Return the alphabet and the characters left to byte fallback, by descending frequency.

    If there are more than `capacity` characters, a quarter of `capacity` is reserved for merges.
    """
    ranked = [character for character, _ in count_characters(word_counts).most_common()]
    alphabet_size = len(ranked) if len(ranked) <= capacity else capacity * 3 // 4
    return ranked[:alphabet_size], ranked[alphabet_size:]


def split_word_counts(word_counts: Mapping[str, int], excluded: Iterable[str]) -> Counter[str]:
    """Return `word_counts` with words split at `excluded` characters and by `split_long_word`."""
    to_space = dict.fromkeys(map(ord, excluded), " ")
    chunk_counts: Counter[str] = Counter()
    for word, count in word_counts.items():
        for fragment in word.translate(to_space).split():
            for chunk in split_long_word(fragment):
                chunk_counts[chunk] += count
    return chunk_counts


def split_long_word(word: str) -> list[str]:
    """Split `word` into chunks of at most MAX_WORD_CHARACTERS characters."""
    step = MAX_WORD_CHARACTERS
    return [word[start : start + step] for start in range(0, len(word), step)]
