"""Reading and writing lines of text: UTF-8, plain or compressed, with LF as the terminator."""

import bz2
import gzip
import io
import lzma
import re
import sys
import unicodedata
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain, groupby, zip_longest
from pathlib import Path
from typing import BinaryIO

from ..errors import UserError
from ..io.atomic import atomic_file

MAX_LINE_BYTES = 1 << 20

_COMPRESSIONS = {
    ".gz": ("gzip", gzip.GzipFile),
    ".xz": ("xz", lzma.LZMAFile),
    ".bz2": ("bzip2", bz2.BZ2File),
}
COMPRESSION_SUFFIXES = tuple(_COMPRESSIONS)

_MAX_UNSORTED_LENGTH = 512
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def normalize_line(line: str) -> str:
    """Return the line in NFC, with each run of whitespace and control characters as one space."""
    if line.isprintable() and "  " not in line:
        return _normalize_nfc(line.strip())
    return _normalize_nfc(" ".join(_CONTROL_CHARACTERS.sub(" ", line).split()))


def _normalize_nfc(line: str) -> str:
    """Return the NFC form of `line`, in O(n log n) time.

    `unicodedata.normalize` orders combining marks by insertion sort, which is quadratic unless
    they are in canonical order already.
    """
    if len(line) > _MAX_UNSORTED_LENGTH and not unicodedata.is_normalized("NFC", line):
        decomposed = "".join(map(partial(unicodedata.normalize, "NFD"), line))
        runs = groupby(decomposed, lambda character: unicodedata.combining(character) > 0)
        line = "".join("".join(sorted(run, key=unicodedata.combining)) for _, run in runs)
    return unicodedata.normalize("NFC", line)


def decode_lines(stream: BinaryIO, name: str) -> Iterator[str]:
    """Yield each line of the stream, normalised, as soon as it arrives. Errors cite `name`."""
    line_number = 0
    try:
        for line_number, raw in enumerate(
            iter(partial(stream.readline, MAX_LINE_BYTES + 1), b""), 1
        ):
            if line_number == 1 and not raw.endswith(b"\n") and b"\r" in raw.strip():
                raise UserError(f"{name} ends its lines with a lone CR; convert them to LF")
            raw = raw.removesuffix(b"\n")
            if len(raw) > MAX_LINE_BYTES:
                raise UserError(
                    f"{name}, line {line_number}: longer than {MAX_LINE_BYTES:,} bytes; "
                    "expected one sentence a line, each ended by LF"
                )
            # Files joined by `cat` have byte-order marks on later lines too.
            yield normalize_line(raw.decode("utf-8").removeprefix("\ufeff"))
    except UnicodeDecodeError as error:
        raise UserError(
            f"{name}, line {line_number}: not UTF-8 (byte 0x{error.object[error.start]:02x}: "
            f"{error.reason}); convert the file to UTF-8"
        ) from error


def read_lines(path: str | Path) -> Iterator[str]:
    """Yield the normalised lines of a file, which may be compressed."""
    with open_binary(Path(path)) as stream:
        yield from decode_lines(stream, str(path))


def write_lines(path: Path, lines: Iterable[str]) -> None:
    """Write `lines` to `path` atomically."""
    with atomic_file(path) as temp_path, temp_path.open("wb") as file:
        file.writelines(f"{line}\n".encode() for line in lines)


def read_standard_input() -> Iterator[str]:
    """Yield the normalised lines of standard input."""
    # Not sys.stdin.buffer: Python aborts at exit if another thread is still waiting on that.
    with open(sys.stdin.fileno(), "rb", closefd=False) as stream:
        yield from decode_lines(stream, "standard input")


def read_pairs(source: Path, target: Path) -> Iterator[tuple[str, str]]:
    """Yield the aligned lines of two files. Raises UserError at the end if their lengths differ."""
    pairs = zip_longest(read_lines(source), read_lines(target))
    for count, pair in enumerate(pairs):
        if None in pair:
            extra_lines = (first or second for first, second in chain([pair], pairs))
            raise make_line_count_error(
                source, target, count, extra_lines, first_is_longer=pair[1] is None
            )
        yield pair


def make_line_count_error(
    first: str | Path,
    second: str | Path,
    common_count: int,
    extra_lines: Iterable[str | None],
    first_is_longer: bool,
) -> UserError:
    """Return the error for two files, one of which has `extra_lines` after `common_count` lines."""
    counts_by_blankness = Counter(not line for line in extra_lines)
    longer_count = common_count + counts_by_blankness.total()
    counts = (longer_count, common_count) if first_is_longer else (common_count, longer_count)
    hint = "they must match line for line"
    if not counts_by_blankness[False]:
        hint += f" ({first if first_is_longer else second} ends in blank lines, which count)"
    return UserError(f"{first} has {counts[0]} lines but {second} has {counts[1]}; {hint}")


@contextmanager
def open_binary(path: Path) -> Iterator[io.BufferedReader]:
    """Open `path` for reading, and decompress it if it has one of COMPRESSION_SUFFIXES."""
    compression, open_compressed = _COMPRESSIONS.get(path.suffix.lower(), ("", None))
    try:
        # The decompressors' own readline is Python code, and several times slower.
        stream = io.BufferedReader(open_compressed(path)) if open_compressed else path.open("rb")
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
    with stream:
        try:
            yield stream
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            if not compression:
                raise
            raise UserError(f"{path}: truncated or damaged {compression} file ({error})") from error
