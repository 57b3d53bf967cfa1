"""Learning and applying BPE merges, at a cost of O(log n) for each merged occurrence.

subword-nmt rescans a whole word for each merge that touches it, and its learner searches all pairs
for the most frequent. In text without spaces, a word is a whole line and most pairs are rare.
"""

import heapq
from array import array
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import pairwise

WORD_END = "</w>"
_MIN_FREQUENCY = 2
_NO_INDEX = -1

Pair = tuple[str, str]


class MergeLearner:
    """Applies the most frequent pair of symbols in turn, with subword-nmt's tie-breaking.

    The words' symbols form a doubly linked list. A symbol that is merged into its left neighbour
    becomes the empty string.
    """

    def __init__(self, word_counts: Mapping[str, int]) -> None:
        self._symbols: list[str] = []
        self._weights: list[int] = []
        self._previous, self._next = array("i"), array("i")
        self._counts = defaultdict[Pair, int](int)
        # The start indices of each pair. Entries invalidated by a merge are skipped when read.
        self._starts = defaultdict[Pair, list[int]](list)
        for word, count in word_counts.items():
            start, end = len(self._symbols), len(self._symbols) + len(word)
            symbols = [*word[:-1], word[-1] + WORD_END]
            self._symbols += symbols
            self._weights += [count] * len(word)
            self._previous.extend([_NO_INDEX, *range(start, end - 1)])
            self._next.extend([*range(start + 1, end), _NO_INDEX])
            for index, pair in enumerate(pairwise(symbols), start):
                self._counts[pair] += count
                self._starts[pair].append(index)

    def learn_merges(self) -> Iterator[Pair]:
        """Yield each merge after applying it, until no pair occurs twice."""
        get_key = cache(_get_descending_key)
        heap: list[tuple[int, tuple[int, ...], tuple[int, ...], Pair]] = []

        def push_pair(pair: Pair) -> None:
            if (count := self._counts[pair]) >= _MIN_FREQUENCY:
                heapq.heappush(heap, (-count, get_key(pair[0]), get_key(pair[1]), pair))

        for pair in self._counts:
            push_pair(pair)
        while heap:
            negated_count, _, _, pair = heapq.heappop(heap)
            if -negated_count != self._counts[pair]:
                push_pair(pair)  # Its count has changed since it was pushed.
                continue
            for created in self._merge_pair(pair):
                push_pair(created)
            yield pair

    def collect_symbols(self) -> set[str]:
        """Return the symbols that the words consist of after the merges so far."""
        return set(self._symbols) - {""}

    def _merge_pair(self, pair: Pair) -> set[Pair]:
        """Merge each occurrence of `pair` from left to right, and return the new pairs."""
        symbols, counts, starts = self._symbols, self._counts, self._starts
        (left, right), merged, created = pair, "".join(pair), set()
        for index in sorted(starts.pop(pair)):
            second = self._next[index]
            if symbols[index] != left or second == _NO_INDEX or symbols[second] != right:
                continue
            weight, before, after = self._weights[index], self._previous[index], self._next[second]
            symbols[index], symbols[second], self._next[index] = merged, "", after
            counts[pair] -= weight
            if before != _NO_INDEX:
                counts[symbols[before], left] -= weight
                counts[new_pair := (symbols[before], merged)] += weight
                starts[new_pair].append(before)
                created.add(new_pair)
            if after != _NO_INDEX:
                self._previous[after] = index
                counts[right, symbols[after]] -= weight
                counts[new_pair := (merged, symbols[after])] += weight
                starts[new_pair].append(index)
                created.add(new_pair)
        return created


def apply_merges(initial_symbols: Sequence[str], ranks: Mapping[Pair, int]) -> list[str]:
    """Merge each occurrence of the lowest-ranked pair, left to right, until no pair is ranked."""
    # The last entry is a sentinel, which is also the first symbol's predecessor, at index -1.
    symbols = [*initial_symbols, ""]
    previous, following = list(range(-1, len(symbols))), list(range(1, len(symbols) + 1))
    heap = [(ranks[pair], index) for index, pair in enumerate(pairwise(symbols)) if pair in ranks]
    heapq.heapify(heap)
    while heap:
        rank, merged_indices = heap[0][0], []
        while heap and heap[0][0] == rank:
            index = heapq.heappop(heap)[1]
            second = following[index]
            if ranks.get((symbols[index], symbols[second])) == rank:
                symbols[index], symbols[second] = symbols[index] + symbols[second], ""
                following[index] = following[second]
                previous[following[index]] = index
                merged_indices.append(index)
        for index in merged_indices:
            for left, right in (previous[index], index), (index, following[index]):
                if (new_rank := ranks.get((symbols[left], symbols[right]))) is not None:
                    heapq.heappush(heap, (new_rank, left))
    return [symbol for symbol in symbols if symbol]


def _get_descending_key(symbol: str) -> tuple[int, ...]:
    """Return a key that sorts strings in descending order."""
    return *(-ord(character) for character in symbol), 1
