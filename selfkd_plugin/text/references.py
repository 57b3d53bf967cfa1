"""References, and the files that are aligned with them: text, corpus files or fairseq's output."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from ..errors import UserError
from .fairseq_output import (
    SUBWORD_MARKERS,
    count_segmented_lines,
    decode_byte_pieces,
    has_byte_pieces,
    is_generate_output,
    parse_generate_output,
)
from .formats import is_corpus_file, is_test_set_markup, read_corpus_pairs, read_corpus_text
from .formats.languages import matches_language
from .mteval_markup import SegmentKey, Segments, is_markup, parse_segments
from .reading import make_line_count_error, read_lines, read_standard_input
from .spooling import SpooledLines

logger = logging.getLogger(__name__)

# Ordinary text can contain a subword marker, so a few marked lines are allowed.
_MAX_MARKED_REFERENCE_RATIO, _MAX_MARKED_REFERENCE_LINES = 0.1, 2
_MAX_EXTRA_MARKED_RATIO = 0.02


def get_display_name(path: str | Path) -> str:
    return "standard input" if path == "-" else str(path)


def has_columns(path: str | Path) -> bool:
    """Return whether `path` is a corpus file from which a ColumnSelection reads one language."""
    return is_corpus_file(path) and not is_test_set_markup(path)


@dataclass(frozen=True)
class ColumnSelection:
    """The languages, or else the columns, to read from corpus files."""

    source_language: str | None = None
    target_language: str | None = None
    columns: Sequence[str] | None = None

    def read_text(self, path: str | Path, role: str) -> Iterator[str]:
        """Yield the source side for the role "src", and the target side for "ref" and "hyp"."""
        if role == "ref" and (self.columns or self.source_language):
            pairs = read_corpus_pairs(
                path, self.source_language, self.target_language, self.columns
            )
            return (target for _, target in pairs)
        if role == "src":
            column = self.columns[0] if self.columns else None
            return read_corpus_text(path, self.source_language, column, "source")
        # A system's file has its own layout, which `columns` does not describe.
        return read_corpus_text(path, self.target_language, role="target")

    def select_versions(self, lines: SpooledLines, role: str, name: str) -> list[Segments]:
        """Return the versions with `role`; if there is none, the translations, or else the source.

        If some versions declare the selected language, the others are ignored.
        """
        language = (self.source_language if role == "src" else self.target_language) or ""
        versions = list(parse_segments(lines, name).items())
        versions = [x for x in versions if matches_language(x[0].language, language)] or versions
        return (
            [segments for version, segments in versions if version.role == role]
            or [segments for version, segments in versions if version.role != "src"]
            or [segments for _, segments in versions]
        )


class References:
    """One or more references of equal length. The first defines the order of the sentences."""

    def __init__(
        self, paths: Sequence[str | Path], selection: ColumnSelection | None = None
    ) -> None:
        self._selection = selection or ColumnSelection()
        self.name = get_display_name(paths[0])
        self.texts: list[SpooledLines] = []
        self._keys: list[SegmentKey] = []  # of the first reference, if it is markup
        self._marked_counts = dict.fromkeys(SUBWORD_MARKERS, 0)
        for path in paths:
            name, lines = get_display_name(path), self._spool_file(path, "ref")
            if not is_markup(lines):
                self._add_reference(lines, name)
                continue
            for segments in self._selection.select_versions(lines, "ref", name):
                if not self.texts:
                    self._keys = list(segments)
                self._add_reference(self._order_segments(segments, name), name)

    def __len__(self) -> int:
        return len(self.texts[0])

    def read_source(self, path: str | Path) -> SpooledLines:
        return self._read_aligned(path, "src")

    def read_hypotheses(self, path: str | Path) -> SpooledLines:
        """Return one translation for each sentence. Raises UserError if they are in subwords."""
        lines = self._read_aligned(path, "hyp")
        for method, count in count_segmented_lines(lines).items():
            if count - self._marked_counts[method] > _MAX_EXTRA_MARKED_RATIO * len(lines):
                raise UserError(
                    f"{_describe_markers(get_display_name(path), method, count, len(lines))}; "
                    f"generate with --post-process {method}"
                )
        if any(map(has_byte_pieces, lines)) and not any(map(has_byte_pieces, self.texts[0])):
            return SpooledLines(map(decode_byte_pieces, lines))
        return lines

    def _spool_file(self, path: str | Path, role: str) -> SpooledLines:
        if not has_columns(path):
            return SpooledLines(read_standard_input() if path == "-" else read_lines(path))
        lines = SpooledLines(self._selection.read_text(path, role))
        if empty_count := sum(not line for line in lines):
            logger.warning("%s: %d of %d units have an empty text", path, empty_count, len(lines))
        return lines

    def _add_reference(self, lines: SpooledLines, name: str) -> None:
        if not any(lines):
            raise UserError(f"{name} contains no text")
        if self.texts:
            self._check_length(lines, name)
        for method, count in count_segmented_lines(lines).items():
            if count > max(_MAX_MARKED_REFERENCE_LINES, _MAX_MARKED_REFERENCE_RATIO * len(lines)):
                description = _describe_markers(name, method, count, len(lines))
                raise UserError(f"{description}; a reference must be unsegmented text")
            self._marked_counts[method] = max(count, self._marked_counts[method])
        self.texts.append(lines)

    def _read_aligned(self, path: str | Path, role: str) -> SpooledLines:
        name, lines = get_display_name(path), self._spool_file(path, role)
        if is_markup(lines):
            versions = self._selection.select_versions(lines, role, name)
            if len(versions) > 1:
                raise UserError(f"{name} contains {len(versions)} parallel texts; expected 1")
            lines = self._order_segments(versions[0], name)
        elif len(lines) != len(self) and is_generate_output(lines):  # several lines a sentence
            lines = SpooledLines(parse_generate_output(lines, len(self), name))
        self._check_length(lines, name)
        return lines

    def _order_segments(self, segments: Segments, name: str) -> SpooledLines:
        """Align by document and segment id if the first reference has them, else by position."""
        if not self._keys:
            return SpooledLines(segments.values())
        if missing := next((key for key in self._keys if key not in segments), None):
            raise UserError(
                f"{name} lacks segment {missing[1]} of document {missing[0]}, which {self.name} has"
            )
        if extra_count := len(segments) - len(self._keys):
            logger.warning("%s: %d segments have no reference, and are ignored", name, extra_count)
        return SpooledLines(segments[key] for key in self._keys)

    def _check_length(self, lines: SpooledLines, name: str) -> None:
        if len(lines) != len(self):
            shorter, longer = sorted((lines, self.texts[0]), key=len)
            extra_lines = islice(longer, len(shorter), None)
            raise make_line_count_error(name, self.name, len(shorter), extra_lines, longer is lines)


def _describe_markers(name: str, method: str, count: int, line_count: int) -> str:
    return (
        f"{name} is still in subword pieces: {count} of {line_count} lines contain "
        f"{SUBWORD_MARKERS[method]!r}"
    )
