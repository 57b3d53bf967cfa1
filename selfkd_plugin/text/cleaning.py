"""--clean: finding duplicates, untranslated copies and extreme length ratios."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import blake2b

import numpy as np

from .corpus import Corpus

KEPT, COPY, LENGTH_RATIO, DUPLICATE, HELD_OUT = range(5)
"""The status of a training pair."""

STATUS_NAMES = {
    COPY: "copy",
    LENGTH_RATIO: "length_ratio",
    DUPLICATE: "duplicate",
    HELD_OUT: "held_out",
}

MAX_LENGTH_RATIO = 3
_LENGTH_MARGIN = 10  # in bytes; the ratio of two very short sentences varies widely


@dataclass(frozen=True)
class PairFeatures:
    """What cleaning needs to know about each pair of a corpus, in 17 bytes a pair."""

    hashes: np.ndarray
    lengths: np.ndarray
    """In UTF-8 bytes, with shape (2, pair_count)."""
    copy_mask: np.ndarray

    @property
    def has_text(self) -> np.ndarray:
        return self.lengths.min(axis=0) > 0


def compute_pair_features(corpus: Corpus, description: str, seed: int) -> PairFeatures:
    """Read `corpus` once. The order of the hashes is a random order that depends on `seed`."""
    digests, lengths, copy_flags = bytearray(), array("I"), bytearray()
    salt = seed.to_bytes(8, "little")
    for batch in corpus.iter_batches(description):
        for source, target in batch:
            source_bytes, target_bytes = source.encode(), target.encode()
            digests += blake2b(
                source_bytes + b"\n" + target_bytes, digest_size=8, salt=salt
            ).digest()
            lengths.extend((len(source_bytes), len(target_bytes)))
            copy_flags.append(source.casefold() == target.casefold())
    return PairFeatures(
        np.frombuffer(digests, "<u8"),
        np.frombuffer(lengths, np.uint32).reshape(-1, 2).T,
        np.frombuffer(copy_flags, bool),
    )


def classify_pairs(corpus_features: Sequence[PairFeatures]) -> np.ndarray:
    """Return the status of each pair of the concatenated corpora.

    Of equal pairs the first is kept. A pair with an empty side is left to `PairFilter`.
    """
    statuses = np.concatenate([_classify_corpus(features) for features in corpus_features])
    has_text = np.concatenate([features.has_text for features in corpus_features])
    is_candidate = has_text & (statuses == KEPT)
    hashes = np.concatenate([features.hashes for features in corpus_features])[is_candidate]
    candidate_statuses = np.full(len(hashes), DUPLICATE, np.uint8)
    candidate_statuses[np.unique(hashes, return_index=True)[1]] = KEPT
    statuses[is_candidate] = candidate_statuses
    return statuses


def _classify_corpus(features: PairFeatures) -> np.ndarray:
    statuses = np.full(len(features.hashes), KEPT, np.uint8)
    is_translation = features.has_text & ~features.copy_mask
    if is_translation.any():
        is_extreme = _find_extreme_ratios(features.lengths[:, is_translation])
        statuses[is_translation] = np.where(is_extreme, np.uint8(LENGTH_RATIO), np.uint8(KEPT))
    statuses[features.has_text & features.copy_mask] = COPY
    return statuses


def _find_extreme_ratios(lengths: np.ndarray) -> np.ndarray:
    """Compare each ratio with the corpus's median, which accounts for the languages and scripts."""
    source, target = lengths.astype(np.float32)
    scale = np.sqrt(np.median(source / target))
    source /= scale
    target *= scale
    longer, shorter = np.maximum(source, target), np.minimum(source, target)
    return longer > MAX_LENGTH_RATIO * shorter + _LENGTH_MARGIN
