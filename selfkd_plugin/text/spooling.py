"""Lines that are read once, as from a pipe, and iterated many times in constant memory."""

import weakref
from collections.abc import Iterable, Iterator
from tempfile import SpooledTemporaryFile

_MAX_MEMORY_BYTES = 1 << 20
_READ_BYTES = 1 << 16


class SpooledLines:
    """Normalised lines in an anonymous temporary file, which is in memory while it is small."""

    def __init__(self, lines: Iterable[str]) -> None:
        self._file = SpooledTemporaryFile(_MAX_MEMORY_BYTES)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._line_count = 0
        for line in lines:
            self._file.write(f"{line}\n".encode())
            self._line_count += 1

    def __len__(self) -> int:
        return self._line_count

    def __iter__(self) -> Iterator[str]:
        offset = 0  # each iterator has its own file position
        while True:
            self._file.seek(offset)
            block = self._file.readlines(_READ_BYTES)
            if not block:
                return
            offset = self._file.tell()
            yield from (line[:-1].decode() for line in block)
