"""The output stream of a command that writes one record for each input line."""

import json
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TextIO

from ..errors import UserError
from ..io.atomic import atomic_file
from ..io.locks import lock_output

STANDARD_STREAM = "-"


def format_score(score: float) -> str:
    return f"{score:.6f}"


def format_json_line(record: Mapping[str, object]) -> str:
    return json.dumps(record, ensure_ascii=False, allow_nan=False) + "\n"


@contextmanager
def open_output(output_path: str | Path) -> Iterator[TextIO]:
    """Yield stdout for STANDARD_STREAM, or a locked file that is replaced atomically."""
    if output_path == STANDARD_STREAM:
        yield sys.stdout
        return
    path = Path(output_path)
    with ExitStack() as stack:
        if path.is_file() or not path.exists():  # a pipe or a device is written to, not replaced
            if not path.parent.is_dir():
                raise UserError(f"cannot write {path}: the directory {path.parent} does not exist")
            stack.enter_context(lock_output(path))
            path = stack.enter_context(atomic_file(path.resolve()))
        yield stack.enter_context(path.open("w", encoding="utf-8", newline="\n"))
