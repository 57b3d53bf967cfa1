"""The statistics of a split, and the word counts that subwords are learnt from."""

import hashlib
import json
import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest

from .corpus import Corpus, CorpusSplit

MAX_WORD_TYPES = 500_000
"""Subwords are learnt from at most this many of the most frequent word types."""

MIN_WORD_TYPES_PER_SIDE = 20_000  # for each side of each pair in a multilingual corpus

# Thai, Lao, Myanmar, Khmer, kana and Han, which are written without spaces.
_UNSPACED_RUN = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]+")
_UNSPACED_CHARACTERS_PER_WORD = 2


@dataclass(frozen=True)
class CorpusStats:
    """The statistics from one pass over a split."""

    pair_counts: list[int]  # of each corpus
    checksum: str
    word_count: int  # on both sides; estimated from the characters in scripts without spaces


def compute_corpus_stats(
    corpus_splits: Sequence[CorpusSplit],
) -> tuple[dict[str, CorpusStats], dict[str, int]]:
    """Return the statistics of each split by name, and the most frequent training words' counts."""
    train_count = sum(corpus_split.split == "train" for corpus_split in corpus_splits)
    max_types = max(MIN_WORD_TYPES_PER_SIDE, MAX_WORD_TYPES // (2 * train_count))
    stats, word_counts = {}, Counter[str]()
    for corpus_split in corpus_splits:
        counters = [word_counts] if train_count == 1 else [Counter[str](), Counter[str]()]
        counters = counters if corpus_split.split == "train" else []
        stats[corpus_split.name] = compute_split_stats(corpus_split, counters)
        for side_counts in counters if len(counters) == 2 else ():
            word_counts.update(_rescale_word_counts(side_counts, max_types))
    return stats, dict(word_counts.most_common(MAX_WORD_TYPES if train_count == 1 else None))


def compute_split_stats(
    corpus_split: CorpusSplit, counters: Sequence[Counter[str]] = ()
) -> CorpusStats:
    """Validate every line, and return the statistics.

    `counters` receive weighted word counts: one gets both sides, and two get one side each.
    """
    pair_counts, entries, word_count = [], [], 0
    for corpus in corpus_split.corpora:
        own_counters = counters if corpus.weight == 1 else [Counter[str]() for _ in counters]
        stats = _scan_corpus(corpus, f"reading {corpus_split.name}", own_counters)
        # --clean may have removed a whole corpus.
        if not (stats.word_count or corpus_split.removed_counts):
            raise corpus.make_no_text_error()
        if corpus.weight != 1:
            for counter, own in zip(counters, own_counters, strict=True):
                counter.update({word: math.ceil(n * corpus.weight) for word, n in own.items()})
        pair_counts += stats.pair_counts
        entries.append((stats.checksum, float(corpus.weight), corpus.tag))
        word_count += round(stats.word_count * min(corpus.weight, 1))
    is_plain = len(entries) == 1 and entries[0][1:] == (1, None)
    checksum = (
        entries[0][0] if is_plain else hashlib.sha256(json.dumps(entries).encode()).hexdigest()
    )
    return CorpusStats(pair_counts, checksum, word_count)


def _scan_corpus(corpus: Corpus, description: str, counters: Sequence[Counter[str]]) -> CorpusStats:
    pair_count, word_count, checksum = 0, 0, hashlib.sha256()
    for batch in corpus.iter_batches(description):
        pair_count += len(batch)
        text = "\n".join(chain.from_iterable(batch)) + "\n"
        checksum.update(text.encode())
        if not text.isascii():
            word_count += (
                sum(map(len, _UNSPACED_RUN.findall(text))) // _UNSPACED_CHARACTERS_PER_WORD
            )
        texts = map(" ".join, zip(*batch, strict=True)) if len(counters) == 2 else [text]
        for words, counter in zip_longest(map(str.split, texts), counters):
            word_count += len(words)
            if counter is not None:
                _update_word_counts(words, counter)
    return CorpusStats([pair_count], checksum.hexdigest(), word_count)


def _update_word_counts(words: list[str], counter: Counter[str]) -> None:
    """Add `words` to `counter`, pruning it to the MAX_WORD_TYPES most frequent to bound memory."""
    counter.update(words)
    if len(counter) > 4 * MAX_WORD_TYPES:
        most_frequent = dict(counter.most_common(MAX_WORD_TYPES))
        counter.clear()
        counter.update(most_frequent)


def _rescale_word_counts(word_counts: Counter[str], max_types: int) -> dict[str, int]:
    """Return the `max_types` most frequent words, rescaled to preserve the total character count.

    Otherwise a language without spaces, in which each line is one word, would be underrepresented.
    """
    kept = word_counts.most_common(max_types)
    total_characters, kept_characters = (
        sum(len(word) * count for word, count in items) for items in (word_counts.items(), kept)
    )
    return {word: round(count * total_characters / kept_characters) for word, count in kept}
