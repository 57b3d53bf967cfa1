"""Readers of contrastive test sets: LingEval97's JSON, and directories of aligned files."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from ..errors import UserError
from .reading import normalize_line, read_pairs


class ContrastiveExample(NamedTuple):
    error_type: str
    source: str
    correct: str
    incorrect: str
    distance: int | None = None


def read_contrastive_examples(path: Path) -> list[ContrastiveExample]:
    """Read the examples at `path`, a LingEval97 JSON file or a directory.

    A directory, or each of its subdirectories, contains `src.*`, `tgt.correct.*` and
    `tgt.incorrect.*`.
    """
    if path.is_dir():
        directories = sorted({file.parent for file in (*path.glob("src.*"), *path.glob("*/src.*"))})
        examples = [
            example for directory in directories for example in _read_aligned_files(directory)
        ]
    else:
        examples = list(_read_lingeval_json(path))
    if not examples:
        raise UserError(f"{path} contains no contrastive pair")
    return examples


def _read_aligned_files(directory: Path) -> Iterator[ContrastiveExample]:
    files = []
    for stem in "src", "tgt.correct", "tgt.incorrect":
        if len(matches := list(directory.glob(f"{stem}.*"))) != 1:
            raise UserError(f"{directory} has {len(matches)} files named {stem}.*; expected one")
        files += matches
    correct_pairs, incorrect_pairs = (list(read_pairs(files[0], file)) for file in files[1:])
    for (source, correct), (_, incorrect) in zip(correct_pairs, incorrect_pairs, strict=True):
        yield ContrastiveExample(directory.resolve().name, source, correct, incorrect)


def _read_lingeval_json(path: Path) -> Iterator[ContrastiveExample]:
    try:
        entries = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not JSON: {error}") from error
    if not isinstance(entries, list):
        raise UserError(f"{path} is not a JSON list, as LingEval97 is")
    for entry_number, entry in enumerate(entries, 1):
        try:
            sentences = _get_text_field(entry, "source"), _get_text_field(entry, "reference")
            for error_entry in entry["errors"]:
                error_type, distance = (
                    _get_text_field(error_entry, "type"),
                    error_entry.get("distance"),
                )
                distance = None if distance is None else int(distance)
                yield ContrastiveExample(
                    error_type, *sentences, _get_text_field(error_entry, "contrastive"), distance
                )
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise UserError(
                f"{path}, entry {entry_number}, is not in LingEval97's format: {cause}"
            ) from error


def _get_text_field(entry: Mapping[str, object], key: str) -> str:
    if not isinstance(value := entry[key], str):
        raise TypeError(f"{key} must be a string, got {type(value).__name__}")
    value.encode()  # raises ValueError for a lone surrogate
    return normalize_line(value)
