"""Grouping a stream of items into chunks for batch processing."""

from collections.abc import Iterable, Iterator
from itertools import islice
from queue import Empty, Queue
from threading import Thread
from typing import TypeVar

DEFAULT_CHUNK_SIZE = 4096

Item = TypeVar("Item")


def iter_chunks(items: Iterable[Item], size: int = DEFAULT_CHUNK_SIZE) -> Iterator[list[Item]]:
    """Yield lists of `size` items; the last may be shorter."""
    iterator = iter(items)
    while chunk := list(islice(iterator, size)):
        yield chunk


def iter_chunks_with_timeout(
    lines: Iterable[str], size: int = DEFAULT_CHUNK_SIZE, timeout: float = 0.05
) -> Iterator[list[str]]:
    """Yield chunks of at most `size` lines. Flush a chunk after `timeout` seconds without input.

    Interactive callers wait for each response, so they never fill a chunk.
    """
    line_queue: Queue[str | Exception | None] = Queue(size)
    Thread(target=_enqueue_lines, args=(lines, line_queue), daemon=True).start()
    chunk: list[str] = []
    while True:
        try:
            item = line_queue.get(timeout=timeout if chunk else None)
        except Empty:
            timed_out = True
        else:
            if not isinstance(item, str):
                break
            chunk.append(item)
            timed_out = False
        if timed_out or len(chunk) == size:
            yield chunk
            chunk = []
    if chunk:
        yield chunk
    if item is not None:
        raise item


def _enqueue_lines(lines: Iterable[str], line_queue: Queue[str | Exception | None]) -> None:
    """Enqueue every line, then None, or the exception that `lines` raised."""
    try:
        for line in lines:
            line_queue.put(line)
    except Exception as error:
        line_queue.put(error)
    else:
        line_queue.put(None)
