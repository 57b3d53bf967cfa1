"""Parquet, with flat columns or a struct such as `translation`."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

from ...errors import UserError
from ..reading import open_binary
from .columns import Side
from .records import KeyPath, get_text, select_key_paths

if TYPE_CHECKING:
    import pyarrow

_BATCH_SIZE = 4096
_BUFFER_BYTES = 1 << 20


def read_parquet(path: Path, sides: Sequence[Side]) -> Iterator[list[str]]:
    """Read only the selected columns, one batch of rows at a time."""
    try:
        import pyarrow.parquet
    except ImportError as error:
        raise UserError(
            f"reading {path} requires pyarrow: pip install 'selfkd_plugin[parquet]'"
        ) from error

    with open_binary(path) as stream:
        try:
            file = pyarrow.parquet.ParquetFile(stream, buffer_size=_BUFFER_BYTES, pre_buffer=False)
            key_paths = select_key_paths(list(_iterate_fields(file.schema_arrow)), sides, path)
            columns = [".".join(key_path) for key_path in key_paths]
            batches = file.iter_batches(_BATCH_SIZE, columns=columns, use_threads=False)
            records = chain.from_iterable(batch.to_pylist() for batch in batches)
            for number, record in enumerate(records, 1):
                yield [get_text(record, key_path, path, number) for key_path in key_paths]
        except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
            reason = " ".join(str(error).split())
            raise UserError(f"{path}: invalid Parquet file ({reason})") from error


def _iterate_fields(fields: Iterable["pyarrow.Field"]) -> Iterator[KeyPath]:
    import pyarrow

    for field in fields:
        if pyarrow.types.is_struct(field.type):
            yield from ((field.name, *key_path) for key_path in _iterate_fields(field.type))
        else:
            yield (field.name,)
