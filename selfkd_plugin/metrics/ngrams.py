"""Clipped n-gram matches for a batch of sentences, vectorized with numpy."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain, count, pairwise
from typing import NamedTuple

import numpy as np


class EncodedTexts(NamedTuple):
    """Parallel texts as integer ids: the references, then the systems."""

    token_ids: np.ndarray  # (num_tokens,), text by text and sentence by sentence
    lengths: np.ndarray  # (num_texts, num_sentences)


def encode_words(texts: Sequence[Sequence[Sequence[str]]]) -> EncodedTexts:
    vocabulary: dict[str, int] = defaultdict(count().__next__)
    words = chain.from_iterable(chain.from_iterable(texts))
    token_ids = np.fromiter(map(vocabulary.__getitem__, words), np.int64)
    return EncodedTexts(token_ids, np.array([[*map(len, text)] for text in texts]))


def encode_characters(texts: Sequence[Sequence[str]]) -> EncodedTexts:
    encoded = "".join(chain.from_iterable(texts)).encode("utf-32-le")
    token_ids = np.frombuffer(encoded, "<u4").astype(np.int64)
    return EncodedTexts(token_ids, np.array([[*map(len, text)] for text in texts]))


def count_ngrams(lengths: np.ndarray, max_order: int) -> np.ndarray:
    """Return the number of n-grams of each order: (...) -> (..., max_order)."""
    return np.maximum(lengths[..., None] - np.arange(max_order), 0)


def count_matches(
    texts: EncodedTexts, num_references: int, max_order: int, merge_references: bool
) -> np.ndarray:
    """Return clipped matches, shaped (num_systems, num_references, num_sentences, max_order).

    With `merge_references`, an n-gram is clipped to its maximum count over the references, as in
    BLEU, and the second dimension has size 1.
    """
    token_ids, lengths = texts
    num_texts, num_sentences = lengths.shape
    flat_lengths, id_range = lengths.ravel(), token_ids.max(initial=0) + 1
    sentence_ids = np.tile(np.arange(num_sentences), num_texts).repeat(flat_lengths)
    sentence_ends = flat_lengths.cumsum().repeat(flat_lengths)
    text_offsets = np.concatenate([[0], lengths.sum(1).cumsum()])
    shape = num_texts - num_references, 1 if merge_references else num_references
    matches = np.zeros((*shape, num_sentences, max_order), np.int64)

    # An n-gram's id is the rank of (its prefix's id, its last token). The empty prefix's id is
    # the sentence index, so equal n-grams of different sentences have different ids.
    starts, ngram_ids = np.arange(len(token_ids)), sentence_ids
    for offset in range(max_order):
        keys = ngram_ids * id_range + token_ids[starts + offset]
        unique_keys, ngram_ids = np.unique(keys, return_inverse=True)
        ngram_sentences = np.empty_like(unique_keys)
        ngram_sentences[ngram_ids] = sentence_ids[starts]
        counts = [
            np.bincount(ngram_ids[begin:end], minlength=len(unique_keys))
            for begin, end in pairwise(starts.searchsorted(text_offsets))
        ]
        references, systems = counts[:num_references], counts[num_references:]
        merged = np.maximum.reduce(references)
        for system, reference in np.ndindex(shape):
            limit = merged if merge_references else references[reference]
            clipped = np.minimum(systems[system], limit)
            matches[system, reference, :, offset] = np.bincount(
                ngram_sentences, clipped, num_sentences
            )
        # Only an n-gram that matches can be the prefix of a longer match.
        is_matched = np.minimum(merged, np.maximum.reduce(systems)) > 0
        keep = is_matched[ngram_ids] & (starts + offset + 1 < sentence_ends[starts])
        starts, ngram_ids = starts[keep], ngram_ids[keep]
    return matches
