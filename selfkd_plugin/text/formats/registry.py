"""The reader for each file suffix, and the checks that all formats share."""

import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from ...errors import UserError
from ..reading import COMPRESSION_SUFFIXES, MAX_LINE_BYTES, normalize_line, read_lines
from .columns import Role, Side
from .delimited import read_csv, read_tsv
from .json_lines import read_json_lines
from .parquet import read_parquet
from .tmx import read_tmx
from .wmt import read_mteval, read_wmt_xml
from .xliff import read_xliff
from .xml_elements import read_root_name

# Yields the raw text of each requested side for each unit; "" where the unit lacks that side.
# An empty row or line, which is not a unit, gives an empty sequence.
Reader = Callable[[Path, Sequence[Side]], Iterator[Sequence[str]]]

_READERS_BY_ROOT: dict[str, Reader] = {
    "tmx": read_tmx,
    "xliff": read_xliff,
    "dataset": read_wmt_xml,
}
_UNSUPPORTED_SUFFIXES = ".xlsx", ".xls", ".ods", ".zip", ".tar", ".tgz"
_SURROGATE = re.compile("[\ud800-\udfff]")


READERS: dict[str, Reader] = {
    ".tsv": read_tsv,
    ".csv": read_csv,
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], read_json_lines),
    ".parquet": read_parquet,
    ".tmx": read_tmx,
    **dict.fromkeys([".xlf", ".xliff", ".sdlxliff", ".mqxliff", ".mxliff"], read_xliff),
    **dict.fromkeys([".sgm", ".sgml", ".xml"], read_mteval),
}


def get_format_suffix(path: str | Path) -> str:
    """Return the lower-case suffix of `path` that precedes any compression suffix."""
    name = Path(str(path).lower())
    return Path(name.stem).suffix if name.suffix in COMPRESSION_SUFFIXES else name.suffix


def is_corpus_file(path: str | Path) -> bool:
    """Return whether the name of `path` has the suffix of a corpus format."""
    return get_format_suffix(path) in READERS


def read_corpus_pairs(
    path: str | Path,
    source: str | None,
    target: str | None,
    columns: Sequence[str] | None = None,
    *,
    keep_empty_rows: bool = False,
) -> Iterator[tuple[str, str]]:
    """Yield the normalised pairs for the languages `source` and `target`; a missing side is "".

    `columns` holds two column names or 1-based numbers. A file with an unknown suffix is TSV.
    With `keep_empty_rows`, each empty row below the header gives ("", "").
    """
    source_column, target_column = columns or (None, None)
    sides = Side("source", source, source_column), Side("target", target, target_column)
    return ((unit[0], unit[1]) for unit in _read_units(Path(path), sides, keep_empty_rows))


def read_corpus_text(
    path: str | Path, language: str | None, column: str | None = None, role: Role = "source"
) -> Iterator[str]:
    """Yield the normalised text of one language, or the lines of a file with an unknown suffix.

    `role` selects the side of a file that does not name its languages.
    """
    if not column and not is_corpus_file(path):
        return read_lines(path)
    return (text for (text,) in _read_units(Path(path), [Side(role, language, column)]))


def is_test_set_markup(path: str | Path) -> bool:
    """Return whether `path` is read as WMT's or IWSLT's markup, whose segments have ids."""
    return is_corpus_file(path) and _get_reader(Path(path)) in (read_mteval, read_wmt_xml)


def _get_reader(path: Path) -> Reader:
    suffix = get_format_suffix(path)
    if suffix in _UNSUPPORTED_SUFFIXES:
        raise UserError(f"cannot read {path}: save it as CSV, or extract it if it is an archive")
    if suffix == ".xml":
        return _READERS_BY_ROOT.get(read_root_name(path), READERS[suffix])
    return READERS.get(suffix, read_tsv)


def _read_units(
    path: Path, sides: Sequence[Side], keep_empty_rows: bool = False
) -> Iterator[list[str]]:
    unit_count = 0
    for unit in _get_reader(path)(path, sides):
        if not unit:
            if keep_empty_rows:
                yield [""] * len(sides)
            continue
        unit_count += 1
        for text in unit:
            if len(text) > MAX_LINE_BYTES:
                raise UserError(
                    f"{path}, unit {unit_count}: longer than {MAX_LINE_BYTES:,} characters"
                )
            if not text.isprintable() and _SURROGATE.search(text):
                raise UserError(f"{path}, unit {unit_count}: unpaired surrogate in {text[:60]!a}")
        yield [normalize_line(text.removeprefix("\ufeff")) for text in unit]
    if not unit_count:
        raise UserError(f"{path} contains no text")
