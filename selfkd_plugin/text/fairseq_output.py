"""Text that fairseq produced: its printed translations, subword markers and byte pieces."""

import re
from collections.abc import Iterable, Sequence

from ..errors import UserError
from .subwords.alphabet import join_pieces

# `normalize_line` has replaced tabs with spaces. H- lines are post-processed; D- also detokenised.
_HYPOTHESIS_LINE = re.compile(r"([HD])-(\d{1,12}) (?:-?\d\S*|-?inf|nan)(?: (.*))?")
_BYTE_PIECE = re.compile(r"(<0x[0-9A-F]{2}>)")
_MIN_SEGMENTED_RATIO = 0.1
SUBWORD_MARKERS = {"sentencepiece": "\u2581", "subword_nmt": "@@ "}
"""Keyed by the value of fairseq's --post-process that removes the marker."""


def has_byte_pieces(text: str) -> bool:
    return bool(_BYTE_PIECE.search(text))


def decode_byte_pieces(text: str) -> str:
    """Return post-processed `text`, normalised, with pieces such as `<0xE2>` decoded as UTF-8."""
    return join_pieces(_BYTE_PIECE.split(text))


def count_segmented_lines(lines: Iterable[str]) -> dict[str, int]:
    """Return, for each key of SUBWORD_MARKERS, the number of lines that contain its marker."""
    counts = dict.fromkeys(SUBWORD_MARKERS, 0)
    for line in lines:
        for method, marker in SUBWORD_MARKERS.items():
            counts[method] += marker in line
    return counts


def detect_subword_method(lines: Sequence[str]) -> str | None:
    """Return the key of SUBWORD_MARKERS if `lines` are in subword pieces, or else None."""
    counts = count_segmented_lines(lines)
    method = max(counts, key=counts.__getitem__)
    return method if counts[method] > _MIN_SEGMENTED_RATIO * len(lines) else None


def is_generate_output(lines: Iterable[str]) -> bool:
    return any(line.startswith("H-") and _HYPOTHESIS_LINE.fullmatch(line) for line in lines)


def parse_generate_output(lines: Iterable[str], sentence_count: int, name: str) -> list[str]:
    """Return the best translation of each of `sentence_count` sentences, in input order.

    `lines` is iterated twice.
    """
    prefix = (
        "D-"
        if any(line.startswith("D-") and _HYPOTHESIS_LINE.fullmatch(line) for line in lines)
        else "H-"
    )
    best_hypotheses: dict[int, str] = {}
    for line in lines:
        if line.startswith(prefix) and (match := _HYPOTHESIS_LINE.fullmatch(line)):
            best_hypotheses.setdefault(int(match[2]), match[3] or "")
    if unexpected := best_hypotheses.keys() ^ range(sentence_count):
        index = min(unexpected)
        problem = "lacks" if index < sentence_count else "has the extra"
        raise UserError(
            f"{name} is fairseq's output for {len(best_hypotheses)} sentences and {problem} "
            f"sentence {index}, counting from 0; the reference has {sentence_count}"
        )
    return [decode_byte_pieces(best_hypotheses.pop(index)) for index in range(sentence_count)]
