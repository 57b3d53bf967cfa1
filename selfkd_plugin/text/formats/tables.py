"""Rows of cells: finding the header, and selecting the requested sides from each row."""

import logging
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import dropwhile, islice, pairwise, tee
from pathlib import Path

from ...errors import UserError
from .columns import (
    Side,
    make_selection_error,
    match_columns,
    match_labels,
    match_role,
    select_columns,
)
from .languages import is_language

logger = logging.getLogger(__name__)

Row = tuple[int, list[str]]  # the number of its first line, and its cells

SAMPLE_ROW_COUNT = 200
_MAX_TITLE_ROW_COUNT = 20


def select_cells(rows: Iterator[Row], sides: Sequence[Side], path: Path) -> Iterator[list[str]]:
    """Yield the cell of each side for each row below the header, and [] for an empty row."""
    rows, lookahead = tee(rows)
    sample = list(islice((row for row in lookahead if _count_filled(row[1])), SAMPLE_ROW_COUNT))
    del lookahead  # or `tee` would buffer every row for it
    if not sample:
        return
    header_index = _find_header(sample, sides)
    header: list[str] | None = None
    if header_index is None:
        title_row_count = _count_title_rows(sample)
        indices, column_count = _select_unnamed_columns(sample[title_row_count:], sides, path)
    else:
        header = sample[header_index][1]
        indices, column_count = select_columns(header, sides, path), len(header)
        title_row_count = header_index
    if title_row_count:
        _warn_once(f"{path}: skipped the title, above line {sample[title_row_count][0]}")
    if title_row_count or header:
        rows = dropwhile(lambda row: row[0] < sample[title_row_count][0], rows)
    last_index, short_row_count, first_short_line = max(indices), 0, 0
    for line_number, cells in rows:
        if not any(map(str.strip, cells)):
            yield []
            continue
        if len(cells) > column_count and any(map(str.strip, cells[column_count:])):
            raise UserError(
                f"{path}, line {line_number}: {len(cells)} fields, expected {column_count}; "
                "a field that contains the delimiter must be quoted"
            )
        if len(cells) <= last_index:
            short_row_count, first_short_line = short_row_count + 1, first_short_line or line_number
            cells += [""] * column_count
        if cells != header:
            yield [cells[index] for index in indices]
    if short_row_count:
        _warn_once(
            f"{path}: {short_row_count} rows have fewer than {last_index + 1} fields, the first on "
            f"line {first_short_line}; a field that contains a line break must be quoted"
        )


@cache
def _warn_once(message: str) -> None:
    """Log `message` once, although a corpus is read in several passes."""
    logger.warning("%s", message)


def _count_title_rows(sample: Sequence[Row]) -> int:
    """Return the number of leading one-cell rows that an empty row separates from the data."""
    row_count = 0
    for index, (row, next_row) in enumerate(pairwise(sample[:_MAX_TITLE_ROW_COUNT]), 1):
        if _count_filled(row[1]) > 1:
            break
        if next_row[0] > row[0] + 1 and _count_filled(next_row[1]) > 1:
            row_count = index
    return row_count


def _count_filled(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _find_header(sample: Sequence[Row], sides: Sequence[Side]) -> int | None:
    """Return the index of the header row, which only a title may precede."""
    max_filled_count = 0
    for index, (line_number, cells) in enumerate(sample[:_MAX_TITLE_ROW_COUNT]):
        filled_count = _count_filled(cells)
        follows_gap = index > 0 and line_number > sample[index - 1][0] + 1
        is_widest = filled_count > max_filled_count
        max_filled_count = max(filled_count, max_filled_count)
        if filled_count == 1 and any(_count_filled(row[1]) > 1 for row in sample):
            continue
        if is_widest and _is_header(cells, sides):
            return index
        # Below rows that are as wide, such as `Exported,2024-01-31`, both sides must be named.
        is_complete = len(sides) > 1 or sum(map(is_language, cells)) > 1
        if follows_gap and is_complete and names_all_sides(cells, sides):
            return index
    return None


def names_all_sides(cells: Sequence[str], sides: Sequence[Side]) -> bool:
    """Return whether `cells` has a different name for each side."""
    if any(side.column_index is not None for side in sides):
        sides = [Side(side.role, side.language) for side in sides]
    candidates = match_columns(cells, sides)
    return all(candidates) and len(set(map(tuple, candidates))) == len(sides)


def _is_header(cells: Sequence[str], sides: Sequence[Side]) -> bool:
    """Return whether `cells` are column names, even if they are not the requested ones."""
    if names_all_sides(cells, sides):
        return True
    role_indices = match_role(cells, "source", True) + match_role(cells, "target", True)
    labels = {*filter(is_language, cells), *(cells[index] for index in role_indices)}
    return len(labels) > 1 or any(
        match_labels(cells, side.column or side.language) and side.column_index is None
        for side in sides
    )


def _select_unnamed_columns(
    sample: Sequence[Row], sides: Sequence[Side], path: Path
) -> tuple[list[int], int]:
    """Return the column index of each side, and the number of columns."""
    # One row with a stray delimiter must not define the number of columns.
    widths = sorted(len(cells) for _, cells in sample)
    column_count = widths[len(widths) // 2]
    filled_indices = sorted(
        {i for _, cells in sample for i, cell in enumerate(cells[:column_count]) if cell.strip()}
    )
    first_row = next(cells for _, cells in sample if len(cells) >= column_count)
    if any(side.column for side in sides):
        return select_columns(first_row, sides, path), column_count
    if len(filled_indices) == 2:
        return [filled_indices[side.default_index] for side in sides], filled_indices[1] + 1
    if column_count == 2:
        return [side.default_index for side in sides], 2
    if len(filled_indices) == len(sides) == 1:
        return filled_indices, column_count
    if column_count == 1:
        raise UserError(
            f"{path} has only 1 column; expected a source and a target, separated by a tab, "
            "or by a comma or a semicolon in a .csv file"
        )
    problem = f"{column_count} columns and no header that names {' and '.join(map(str, sides))}"
    raise make_selection_error(path, problem, first_row)
