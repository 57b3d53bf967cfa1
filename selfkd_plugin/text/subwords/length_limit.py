"""Splitting a subword sequence that exceeds a model's maximum length."""

from collections.abc import Sequence


def split_pieces(pieces: Sequence[str], word_starts: Sequence[bool], limit: int) -> list[list[str]]:
    """Split `pieces` into chunks of at most `limit` pieces, whose concatenation is `pieces`.

    A chunk ends at the last word boundary, or else at the last character boundary. Empty `pieces`
    give no chunks.
    """
    chunks = []
    start = 0
    while start < len(pieces):
        end = start + limit
        if end < len(pieces):
            candidates = range(end, start, -1)
            character_boundary = next(
                (index for index in candidates if not _is_continuation_byte(pieces[index])), end
            )
            end = next((index for index in candidates if word_starts[index]), character_boundary)
        chunks.append(list(pieces[start:end]))
        start = end
    return chunks


def _is_continuation_byte(piece: str) -> bool:
    """Return whether `piece` is a UTF-8 continuation byte."""
    return piece.startswith(("<0x8", "<0x9", "<0xA", "<0xB"))
