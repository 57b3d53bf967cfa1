"""Selecting the columns of a table, or the language versions of a unit, for the requested sides."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal

from ...errors import UserError
from .languages import (
    SOURCE_WORDS,
    TARGET_WORDS,
    TEXT_WORDS,
    matches_language,
    parse_language_tag,
    split_words,
    translate_language_name,
)

Role = Literal["source", "target"]
# The language and the text of each version of a unit, source first. "" is an undeclared language.
Versions = Sequence[tuple[str, str]]

_ROLE_WORDS = {"source": SOURCE_WORDS, "target": TARGET_WORDS}
_MAX_LISTED_LABELS = 12


@dataclass(frozen=True)
class Side:
    """One text to read from each unit. `column` overrides `language`, which overrides `role`."""

    role: Role
    language: str | None = None
    column: str | None = None  # a name or a 1-based number

    def __str__(self) -> str:
        name = self.column or self.language
        return repr(name) if name else f"the {self.role}, whose language is not given"

    @property
    def default_index(self) -> int:
        """The index of this side among two unnamed columns."""
        return int(self.role == "target")

    @property
    def column_index(self) -> int | None:
        """The 0-based index, if `column` is a number."""
        return int(self.column) - 1 if self.column and self.column.isdecimal() else None


def match_labels(labels: Sequence[str], name: str | None) -> list[int]:
    """Return the indices of the labels that equal `name`, or else that denote that language."""
    if not name:
        return []
    words = split_words(name)
    return (
        [index for index, label in enumerate(labels) if label.strip() == name]
        or [index for index, label in enumerate(labels) if words and split_words(label) == words]
        or [index for index, label in enumerate(labels) if matches_language(label, name)]
    )


def match_role(labels: Sequence[str], role: Role, allow_language: bool = False) -> list[int]:
    """Return the indices of labels like `src` and `Source text`; `Source (de)` only if allowed."""
    return [
        index
        for index, label in enumerate(labels)
        # Only the last component of a nested name counts: `translation.src` is a source.
        if _ROLE_WORDS[role].intersection(split_words(label.rpartition(".")[2]))
        and (
            set(split_words(label)) <= SOURCE_WORDS | TARGET_WORDS | TEXT_WORDS
            or (allow_language and parse_language_tag(label))
        )
    ]


def match_columns(labels: Sequence[str], sides: Sequence[Side]) -> list[list[int]]:
    """Return the candidate column indices for each side."""
    if any(side.column for side in sides):
        return [_match_column(labels, side) for side in sides]
    languages = [side.language for side in sides]
    by_language = [
        match_labels(labels, language)
        or match_labels([translate_language_name(x, languages) for x in labels], language)
        for language in languages
    ]
    if all(by_language):
        return by_language
    by_role = [match_role(labels, side.role, not side.language) for side in sides]
    if len(sides) == 1:
        # In monolingual corpora, a `source` column next to `text` holds the provenance.
        is_parallel = match_role(labels, "source", True) and match_role(labels, "target", True)
        by_text = [i for i, x in enumerate(labels) if x.strip().casefold() in TEXT_WORDS]
        return by_role if is_parallel else [by_text or by_role[0]]
    if all(by_role):
        return by_role
    if sum(map(bool, labels)) == 2:
        return [first or second for first, second in zip(by_language, by_role, strict=True)]
    return by_language


def select_columns(labels: Sequence[str], sides: Sequence[Side], path: Path) -> list[int]:
    """Return the column index of each side. Raises UserError unless it is unambiguous."""
    candidates = match_columns(labels, sides)
    for side, indices in zip(sides, candidates, strict=True):
        if len(indices) != 1:
            problem = f"{len(indices)} columns" if indices else "no column"
            raise make_selection_error(path, f"{problem} for {side}", labels)
    selected = [indices[0] for indices in candidates]
    if len(set(selected)) < len(selected):
        raise make_selection_error(path, f"the same column for {sides[0]} and {sides[1]}", labels)
    return selected


def select_versions(
    units: Iterable[Versions], sides: Sequence[Side], path: Path
) -> Iterator[list[str]]:
    """Yield the text of each side, for formats in which each unit declares its own languages."""
    seen_labels: dict[str, None] = {}
    matched_sides: set[Side] = set()

    @cache
    def select_indices(labels: tuple[str, ...]) -> list[int | None]:
        indices = _match_versions(labels, sides, path)
        seen_labels.update(dict.fromkeys(labels))
        matched_sides.update(x for x, i in zip(sides, indices, strict=True) if i is not None)
        return indices

    for versions in units:
        indices = select_indices(tuple([label for label, _ in versions]))
        yield ["" if index is None else versions[index][1] for index in indices]
    for side in sides:
        if seen_labels and side not in matched_sides:
            raise make_selection_error(path, f"no text for {side}", list(seen_labels))


def make_selection_error(path: Path, problem: str, labels: Sequence[str]) -> UserError:
    listed = [repr(label.strip()[:30]) for label in labels[:_MAX_LISTED_LABELS]]
    ellipsis = ", ..." * (len(labels) > _MAX_LISTED_LABELS)
    return UserError(
        f"{path} has {problem} (found {', '.join(listed)}{ellipsis}); "
        "select by name or number with --columns SRC TGT"
    )


def _match_column(labels: Sequence[str], side: Side) -> list[int]:
    if side.column_index is None:
        return match_labels(labels, side.column)
    return [side.column_index] if 0 <= side.column_index < len(labels) else []


def _match_versions(labels: Sequence[str], sides: Sequence[Side], path: Path) -> list[int | None]:
    candidates = [
        _match_column(labels, side) if side.column else match_labels(labels, side.language)
        for side in sides
    ]
    selected: list[int | None] = []
    for side, indices in zip(sides, candidates, strict=True):
        # Of several translations into exactly the same language, the first is used.
        if len({labels[index].casefold() for index in indices}) > 1:
            raise make_selection_error(path, f"{len(indices)} languages for {side}", labels)
        if not indices and not side.column and len(labels) == 2:
            index = next((1 - other[0] for other in candidates if other), side.default_index)
            indices = [] if side.language and labels[index] else [index]
        selected.append(indices[0] if indices else None)
    if len(sides) == 2 and selected[0] is not None and selected[0] == selected[1]:
        raise make_selection_error(path, f"the same text for {sides[0]} and {sides[1]}", labels)
    return selected
