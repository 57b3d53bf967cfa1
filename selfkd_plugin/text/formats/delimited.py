"""TSV and CSV."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from ...errors import UserError
from .columns import Side
from .decoding import read_raw_lines
from .tables import SAMPLE_ROW_COUNT, Row, names_all_sides, select_cells

# In order of preference: the comma is last because it is the most common one in ordinary text.
_DELIMITERS = "\t;|,"
_DELIMITER_DECLARATION = re.compile(r'"?sep=(.)"?[\t;,]*', re.I)
_QUOTED_FIELD = re.compile(r'(?<![^\t])"[^"]*(?:""[^"]*)*"(?![^\t])')
_MAX_LINES_PER_RECORD = 100
_MIN_FULLY_QUOTED_ROWS = 3


def read_tsv(path: Path, sides: Sequence[Side]) -> Iterator[list[str]]:
    """Read tab-separated values. A quote is text unless the whole file has CSV's quoting."""
    first_line = next(read_raw_lines(path), "")
    if "\t" not in first_line and len(sides) > 1:
        for delimiter in _DELIMITERS:  # a CSV file under another name
            if first_line == f"sep={delimiter}" or names_all_sides(
                first_line.split(delimiter), sides
            ):
                return select_cells(_parse_rows(read_raw_lines(path), delimiter, path), sides, path)
    if _has_csv_quoting(read_raw_lines(path)):
        return select_cells(_parse_rows(read_raw_lines(path), "\t", path), sides, path)
    rows = (
        (line_number, line.split("\t"))
        for line_number, line in enumerate(read_raw_lines(path), 1)
        if line_number > 1 or not _DELIMITER_DECLARATION.fullmatch(line)
    )
    return select_cells(rows, sides, path)


def read_csv(path: Path, sides: Sequence[Side]) -> Iterator[list[str]]:
    """Read values separated by commas, semicolons, vertical bars or tabs."""
    sample = list(islice(read_raw_lines(path), SAMPLE_ROW_COUNT))
    if sample and (declaration := _DELIMITER_DECLARATION.fullmatch(sample[0])):
        delimiter = declaration[1]
    else:
        delimiter = max(_DELIMITERS, key=lambda x: _score_delimiter(sample, x, path))
    if delimiter == "\t" and any("\t" in line for line in sample):
        return read_tsv(path, sides)
    return select_cells(_parse_rows(read_raw_lines(path), delimiter, path), sides, path)


def _parse_rows(lines: Iterable[str], delimiter: str, path: Path) -> Iterator[Row]:
    # The csv module rejects a CR in an unquoted field and, before Python 3.11, any NUL.
    lines = (line.replace("\r", " ").replace("\0", " ") + "\n" for line in lines)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line_number = 1
    try:
        for cells in reader:
            if line_number > 1 or not _DELIMITER_DECLARATION.fullmatch(delimiter.join(cells)):
                yield line_number, cells
            line_number = reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{path}, line {line_number}: invalid quoting ({error}); a field that starts with "
            'a quote must end with one, and a quote inside it is written ""'
        ) from error


def _score_delimiter(sample: Sequence[str], delimiter: str, path: Path) -> tuple[int, bool]:
    """Return how many rows have the most common width above 1, and whether that width is 2."""
    widths: Counter[int] = Counter()
    with suppress(UserError):
        for _, cells in _parse_rows(sample, delimiter, path):
            widths[len(cells)] += len(cells) > 1
    width, row_count = max(widths.items(), key=lambda item: item[1], default=(0, 0))
    return row_count, width == 2


def _has_csv_quoting(lines: Iterator[str]) -> bool:
    """Return whether a spreadsheet or a CSV library wrote these tab-separated lines.

    Every quote must then belong to a well-formed quoted field. That alone also holds for quoted
    speech, so some field must need its quotes, or else every row must have them.
    """
    needs_quotes, quoted_row_count, row_count = False, 0, 0
    for record in lines:
        row_count += bool(record)
        if '"' not in record:
            continue
        for _ in range(_MAX_LINES_PER_RECORD):
            if record.count('"') % 2 == 0:
                break
            record += "\n" + next(lines, "")
        fields, remainder = _QUOTED_FIELD.findall(record), _QUOTED_FIELD.sub("", record)
        if '"' in remainder or "\n" in remainder:
            return False
        # A quotation that opens in one cell and closes in another is no evidence.
        if not any("\t" in field and ("\n" in field or "\t" not in remainder) for field in fields):
            needs_quotes |= any(re.search('["\t\n]', field[1:-1]) for field in fields)
            quoted_row_count += 1
    return needs_quotes or quoted_row_count == row_count >= _MIN_FULLY_QUOTED_ROWS
