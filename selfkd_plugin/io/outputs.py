"""The check that an output replaces no input, checkpoint or file of a data directory."""

import os
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ..errors import UserError
from .typed_json import read_json

MANIFEST_FILE = "selfkd.json"

# What fairseq-preprocess and `selfkd distill` write, and the subword models that fairseq looks for.
_DATA_FILE_NAME = re.compile(
    r"dict(\..+)?\.txt|.+\.(bin|idx)|(train|valid|test)\d*\.(?P<source>[^.]+)-(?P<target>[^.]+)"
    r"\.((?P=source)|(?P=target))|alignment\..+\.txt|preprocess\.log|distilled\.json"
    r"|.+\.model|bpecodes|codes?"
)
_ZIP_MAGIC = b"PK\x03\x04"
_LEGACY_TORCH_MAGIC = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")


def check_output_path(
    output: str | Path,
    flag: str,
    inputs: Iterable[str | Path | None] = (),
    *,
    reads_stdin: bool = False,
    replaces_checkpoint: bool = False,
) -> None:
    """Raise UserError if writing `output`, the value of `flag`, would replace a protected file.

    `inputs` are the files and directories that the command reads; None entries are skipped.
    Paths are compared by inode, so symbolic and hard links are detected.

    An existing file must not be an input, the file on stdin (if `reads_stdin`), a file of any data
    directory or export, or a checkpoint. With `replaces_checkpoint`, the caller decides which
    checkpoints it may replace.

    An existing directory must not be an input, and neither may the data files in it, which
    rewriting it replaces. The caller checks that the directory is of the kind that it writes.
    """
    output = Path(output)
    if not (output.is_file() or output.is_dir()):
        return  # Nothing is replaced: the path is new, a pipe or a device.
    input_names = _index_inputs(inputs, reads_stdin)
    for path in [output, *_list_data_files(output)]:
        if name := input_names.get(_get_inode(path.stat())):
            raise UserError(
                f"{flag} {output} would replace the input {name}; choose another {flag}"
            )
    if output.is_dir():
        return
    for path in output, output.resolve():
        if path in _list_data_files(path.parent):
            raise UserError(
                f"{flag} {output} would replace a file of the data directory or export "
                f"{path.parent}; choose another {flag}"
            )
    if not replaces_checkpoint and _is_checkpoint(output):
        raise UserError(f"{flag} {output} would replace a checkpoint; choose another {flag}")


def _index_inputs(
    inputs: Iterable[str | Path | None], reads_stdin: bool
) -> dict[tuple[int, int], str]:
    """Map the inode of each input, and of each data file in an input directory, to its name."""
    paths = [Path(path) for path in inputs if path is not None]
    paths += [file for path in paths for file in _list_data_files(path)]
    names = {_get_inode(path.stat()): str(path) for path in paths if path.exists()}
    if reads_stdin and sys.stdin is not None:
        with suppress(OSError, ValueError):  # stdin is closed, or has no descriptor
            names[_get_inode(os.fstat(sys.stdin.fileno()))] = "on stdin"
    return names


def _get_inode(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


def _list_data_files(directory: Path) -> list[Path]:
    """Return the files that make `directory` a data directory or an export, if it is one."""
    if (directory / MANIFEST_FILE).is_file():
        listed = read_json(directory / MANIFEST_FILE).get("files")
        names = [MANIFEST_FILE, *(listed if isinstance(listed, list) else [])]
    elif any(directory.glob("dict.*.txt")) or (directory / "dict.txt").is_file():
        names = []
    else:
        return []
    return [
        path
        for path in directory.iterdir()
        if (path.name in names or _DATA_FILE_NAME.fullmatch(path.name)) and path.is_file()
    ]


def _is_checkpoint(path: Path) -> bool:
    """Return whether `path` has the header of either format of `torch.save`."""
    with path.open("rb") as file:
        header = file.read(1024)
    is_zip_format = header.startswith(_ZIP_MAGIC) and b"/data.pkl" in header
    return is_zip_format or _LEGACY_TORCH_MAGIC in header[:32]
