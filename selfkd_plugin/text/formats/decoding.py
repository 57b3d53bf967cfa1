"""The lines of a table, as spreadsheets and Windows programs save it."""

import codecs
import io
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from ...errors import UserError
from ..reading import MAX_LINE_BYTES, open_binary

_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")


def read_raw_lines(path: Path, max_length: int = 4 * MAX_LINE_BYTES) -> Iterator[str]:
    """Yield the lines of `path` without their terminators. A `max_length` of -1 is no limit.

    The encoding is UTF-8, or UTF-16 if a byte-order mark declares it ("Unicode Text" in Excel).
    """
    with open_binary(path) as stream:
        head = stream.peek()
        is_utf16 = head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        if b"\0" in head[:2] or head.startswith(codecs.BOM_UTF32_LE):
            raise UserError(f"{path} is neither UTF-8 nor UTF-16 with a byte-order mark")
        newline = "\r" if b"\r" in head and b"\n" not in head else "\n"
        encoding = "utf-16" if is_utf16 else "utf-8"
        with io.TextIOWrapper(stream, encoding, "surrogateescape", newline) as text:
            try:
                for line_number, line in enumerate(iter(partial(text.readline, max_length), ""), 1):
                    if len(line) == max_length:
                        raise UserError(
                            f"{path}, line {line_number}: longer than {max_length:,} characters"
                        )
                    if not line.isascii() and (match := _UNDECODED_BYTE.search(line)):
                        raise UserError(
                            f"{path}, line {line_number}: not UTF-8 (byte "
                            f"0x{ord(match[0]) & 0xFF:02x}); save the file as UTF-8"
                        )
                    # Files joined by `cat` have byte-order marks on later lines too.
                    yield line.removeprefix("\ufeff").strip("\r\n")
            except UnicodeError as error:
                raise UserError(f"{path}: invalid {encoding} ({error})") from error
