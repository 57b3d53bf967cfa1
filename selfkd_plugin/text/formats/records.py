"""Nested records, as JSON and Parquet store them."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from ...errors import UserError
from .columns import Side, select_columns

KeyPath = tuple[str, ...]


def iterate_key_paths(record: Mapping[str, object]) -> Iterator[KeyPath]:
    """Yield the keys that lead to each value that is not itself a record."""
    for key, value in record.items():
        if isinstance(value, dict):
            yield from ((key, *key_path) for key_path in iterate_key_paths(value))
        else:
            yield (key,)


def select_key_paths(
    key_paths: Sequence[KeyPath], sides: Sequence[Side], path: Path
) -> list[KeyPath]:
    """Return the key path of each side. A nested field is named by its last key, if unique."""
    last_keys = [key_path[-1] for key_path in key_paths]
    requested_names = {side.column for side in sides}
    labels = [
        name if last_keys.count(last_key) > 1 or name in requested_names else last_key
        for last_key, name in zip(last_keys, map(".".join, key_paths), strict=True)
    ]
    if len(labels) == len(sides) == 1 and not sides[0].language and not sides[0].column:
        return list(key_paths)
    return [key_paths[index] for index in select_columns(labels, sides, path)]


def get_text(record: object, key_path: KeyPath, path: Path, record_number: int) -> str:
    """Return the value at `key_path` as text; "" if it is absent or null."""
    value = record
    for key in key_path:
        value = value.get(key) if isinstance(value, dict) else None
    if isinstance(value, list | dict | bytes):
        raise UserError(
            f"{path}, record {record_number}: {'.'.join(key_path)} must be text, "
            f"got {type(value).__name__}"
        )
    if isinstance(value, bool):
        return str(value).lower()
    return "" if value is None else str(value)
