"""Reading the JSON records that selfkd writes, and validating their field types."""

import json
from collections.abc import Mapping
from pathlib import Path
from types import UnionType
from typing import Any, NewType, get_args, get_origin

from ..errors import UserError

FileName = NewType("FileName", str)
"""A string that is valid as part of a file name."""


def read_json(path: Path) -> dict[str, Any]:
    """Return the JSON object in `path`. Raises UserError if the file contains anything else."""
    try:
        record = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is damaged ({error})") from error
    if not isinstance(record, dict):
        raise UserError(f"{path} is damaged (expected a JSON object)")
    return record


def check_fields(
    path: Path, record: Mapping[str, object], field_types: Mapping[str, object]
) -> None:
    """Raise UserError unless `record` has each field of `field_types`, such as `list[FileName]`."""
    for name, field_type in field_types.items():
        if name not in record or not _matches_type(record[name], field_type):
            raise UserError(f"{path} is damaged (its {name} is missing or malformed)")


def _matches_type(value: object, field_type: object) -> bool:
    origin, type_args = get_origin(field_type), get_args(field_type)
    if origin is dict:
        return isinstance(value, dict) and all(
            _matches_type(item, type_args[1]) for item in value.values()
        )
    if origin is list:
        return isinstance(value, list) and all(_matches_type(item, type_args[0]) for item in value)
    if origin is tuple:
        return (
            isinstance(value, list)
            and len(value) == len(type_args)
            and all(map(_matches_type, value, type_args))
        )
    if field_type is FileName:
        return (
            isinstance(value, str)
            and value.isprintable()
            and "/" not in value
            and 0 < len(value.encode()) <= 255
        )
    if field_type in (int, float):  # every stored number is a count or a duration
        return (
            isinstance(value, int | float)
            and type(value) in (int, field_type)
            and 0 <= value < 2**63
        )
    if not isinstance(field_type, type | UnionType):
        raise TypeError(f"unsupported field type {field_type!r}")
    return isinstance(value, field_type)
