"""Grouping sentences of similar length into batches. No torch."""

from collections.abc import Iterator, Sequence


def iter_length_batches(
    lengths: Sequence[int], max_tokens: int, max_sentences: int | None
) -> Iterator[list[int]]:
    """Yield batches of indices into `lengths`, in order of decreasing length."""
    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    start = 0
    while start < len(order):
        size = max(1, min(max_sentences or len(order), max_tokens // lengths[order[start]]))
        yield order[start : start + size]
        start += size
