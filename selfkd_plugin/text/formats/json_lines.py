"""JSON Lines, and JSON files that hold an array of the same records."""

import json
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

from ...errors import UserError
from .columns import Side
from .decoding import read_raw_lines
from .records import get_text, iterate_key_paths, select_key_paths
from .tables import SAMPLE_ROW_COUNT, select_cells

# Numbers keep their spelling. NaN is what Python writes for an empty cell of a data frame.
_DECODER = json.JSONDecoder(
    parse_int=str, parse_float=str, parse_constant=lambda _: None, strict=False
)


def read_json_lines(path: Path, sides: Sequence[Side]) -> Iterator[list[str]]:
    """Read objects, flat or nested, by their keys; read arrays as the rows of a table."""
    values = _parse_values(path)
    sample = list(islice(values, SAMPLE_ROW_COUNT))
    first = next((value for value in sample if value is not None), None)
    records = enumerate(chain(sample, values), 1)
    if isinstance(first, list):
        rows = ((number, _get_cells(record, path, number)) for number, record in records)
        yield from select_cells(rows, sides, path)
        return
    all_key_paths = chain.from_iterable(iterate_key_paths(x) for x in sample if isinstance(x, dict))
    key_paths = None
    for number, record in records:
        if record is None:
            yield []
            continue
        if not isinstance(record, dict):
            raise UserError(f"{path}, record {number}: expected an object, got {record!r:.40}")
        key_paths = key_paths or select_key_paths(list(dict.fromkeys(all_key_paths)), sides, path)
        yield [get_text(record, key_path, path, number) for key_path in key_paths]


def _get_cells(record: object, path: Path, number: int) -> list[str]:
    if record is None:
        return []
    if not isinstance(record, list):
        raise UserError(f"{path}, record {number}: expected an array, got {record!r:.40}")
    return [get_text({"a cell": value}, ("a cell",), path, number) for value in record]


def _parse_values(path: Path) -> Iterator[object]:
    """Yield the top-level values, or the elements of a top-level array; None for a blank line."""
    lines = enumerate(read_raw_lines(path, max_length=-1), 1)
    is_first = True
    for line_number, line in lines:
        if not line.strip():
            yield None
            continue
        try:
            values = [_DECODER.decode(line)]
        except (json.JSONDecodeError, RecursionError):
            # An indented document does not end on its first line, and is read whole.
            remainder = (text for _, text in lines) if is_first else ()
            values = list(_parse_document("\n".join([line, *remainder]), path, line_number))
        is_first = False
        for value in values:
            if isinstance(value, list) and all(isinstance(x, dict | list) for x in value):
                yield from value
            else:
                yield value


def _parse_document(text: str, path: Path, first_line_number: int) -> Iterator[object]:
    index, text = 0, text.rstrip()
    try:
        while index < len(text):
            if text[index].isspace():
                index += 1
            else:
                value, index = _DECODER.raw_decode(text, index)
                yield value
    except json.JSONDecodeError as error:
        line_number = first_line_number + error.lineno - 1
        raise UserError(f"{path}, line {line_number}: invalid JSON ({error.msg})") from error
    except RecursionError as error:
        raise UserError(f"{path}, line {first_line_number}: JSON is nested too deeply") from error
