"""Translation directions, such as en-de, and target-language tags."""

import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from ..errors import UserError

Direction = tuple[str, str]
_MAX_PATTERN_LENGTH = 256


def format_language_tag(language: str) -> str:
    return f"<2{language}>"


def get_language_tag_indices(symbols: Sequence[str]) -> range:
    """Return the indices of the last contiguous range of language tags in `symbols`."""
    indices = [i for i, symbol in enumerate(symbols) if re.fullmatch(r"<2.+>", symbol)]
    while indices and indices[-1] - indices[0] >= len(indices):
        del indices[0]
    return range(indices[0], indices[-1] + 1) if indices else range(0)


def parse_pair(text: str) -> Direction:
    """Parse a language pair such as `de-en`."""
    if not (match := re.fullmatch(r"(\w+)-(\w+)", text)) or match[1] == match[2]:
        raise UserError(
            f"{text!r} is not a pair of two languages such as de-en; "
            "a language code may contain only letters, digits and '_'"
        )
    return match[1], match[2]


def select_directions(pairs: Iterable[Direction], patterns: str) -> list[Direction]:
    """Return the directions of `pairs` that match `patterns`, a glob list such as `en-*,de-en`."""
    available = sorted({direction for a, b in pairs for direction in ((a, b), (b, a))})
    selected: set[Direction] = set()
    for pattern in patterns.split(","):
        if len(pattern) > _MAX_PATTERN_LENGTH:  # fnmatch's cost is quadratic
            raise UserError(
                f"a direction pattern exceeds {_MAX_PATTERN_LENGTH} characters: {pattern[:40]!r}..."
            )
        matches = {
            direction
            for direction in available
            if fnmatchcase("-".join(direction), pattern.strip())
        }
        if not matches:
            raise UserError(
                f"the data has no direction {pattern!r}; it has {format_directions(available)}"
            )
        selected |= matches
    return sorted(selected)


def format_directions(directions: Iterable[Sequence[str]]) -> str:
    return ", ".join("-".join(direction) for direction in directions) or "none"
