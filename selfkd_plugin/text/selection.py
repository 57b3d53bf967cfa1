"""Removing training pairs before subwords are learnt: --clean and --valid-size."""

import os
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import compress
from pathlib import Path

import numpy as np

from ..errors import UserError
from .cleaning import (
    HELD_OUT,
    KEPT,
    STATUS_NAMES,
    PairFeatures,
    classify_pairs,
    compute_pair_features,
)
from .corpus import Corpus, CorpusSplit, SentencePair
from .reading import normalize_line, write_lines

MAX_HELD_OUT_BYTES = 1000
"""The longest side of a held-out pair, so that it fits fairseq's default of 1024 positions."""


def select_pairs(
    train: CorpusSplit, clean: bool, valid_size: int | None, seed: int
) -> list[CorpusSplit]:
    """Return the held-out valid split, if `valid_size` is set, and what remains of `train`."""
    features = [
        compute_pair_features(corpus, f"scanning {train.name}", seed) for corpus in train.corpora
    ]
    for corpus, corpus_features in zip(train.corpora, features, strict=True):
        if not corpus_features.lengths.any():
            raise corpus.make_no_text_error()
    pair_counts = [len(corpus_features.hashes) for corpus_features in features]
    all_statuses = classify_pairs(features) if clean else np.full(sum(pair_counts), KEPT, np.uint8)
    statuses = np.split(all_statuses, np.cumsum(pair_counts)[:-1])  # views, one for each corpus
    reasons = [status for status in STATUS_NAMES if (valid_size if status == HELD_OUT else clean)]

    splits = []
    if valid_size:
        first = train.corpora[0]
        valid_mask = _choose_held_out(first, features[0], statuses[0], valid_size)
        valid_hashes = features[0].hashes[valid_mask]
        for corpus_features, corpus_statuses in zip(features, statuses, strict=True):
            is_held_out = np.isin(corpus_features.hashes, valid_hashes)
            corpus_statuses[is_held_out & (corpus_statuses == KEPT)] = HELD_OUT
        valid_pairs = list(_iter_selected(first, valid_mask))
        valid = replace(first, iter_pairs=partial(iter, valid_pairs), weight=1.0)
        splits.append(CorpusSplit("valid" + train.name_suffix, "valid", train.pair, [valid]))

    remaining = [
        replace(corpus, iter_pairs=partial(_iter_selected, corpus, corpus_statuses == KEPT))
        for corpus, corpus_statuses in zip(train.corpora, statuses, strict=True)
    ]
    removed_counts = {
        STATUS_NAMES[reason]: int((all_statuses == reason).sum()) for reason in reasons
    }
    if not (all_statuses == KEPT).any():
        counts = ", ".join(f"{count} {reason}" for reason, count in removed_counts.items())
        raise UserError(f"no pairs remain in {train.description} (removed: {counts})")
    iter_removed = partial(_iter_removed_rows, train, statuses) if clean else None
    return [
        *splits,
        replace(train, corpora=remaining, removed_counts=removed_counts, iter_removed=iter_removed),
    ]


def write_removed_pairs(directory: Path, corpus_split: CorpusSplit) -> None:
    """Write the pairs that --clean removed from `corpus_split`, if it was cleaned."""
    if corpus_split.iter_removed:
        write_lines(directory / get_removed_filename(corpus_split), corpus_split.iter_removed())


def get_removed_filename(corpus_split: CorpusSplit) -> str:
    return f"removed{corpus_split.name_suffix}.tsv"


def _choose_held_out(
    corpus: Corpus, features: PairFeatures, statuses: np.ndarray, valid_size: int
) -> np.ndarray:
    """Return a mask of the `valid_size` distinct pairs with the smallest hashes."""
    fits = features.lengths.max(axis=0) <= MAX_HELD_OUT_BYTES
    candidates = np.flatnonzero(features.has_text & fits & (statuses == KEPT))
    _, first_indices = np.unique(features.hashes[candidates], return_index=True)
    if valid_size >= len(first_indices):
        raise UserError(
            f"--valid-size {valid_size} must be below the {len(first_indices)} distinct usable "
            f"pairs of {corpus.description}"
        )
    mask = np.zeros(len(statuses), bool)
    mask[candidates[first_indices[:valid_size]]] = True
    return mask


def _iter_selected(corpus: Corpus, mask: np.ndarray) -> Iterator[SentencePair]:
    return compress(corpus.iter_pairs(), mask.data)


def _iter_removed_rows(train: CorpusSplit, statuses: list[np.ndarray]) -> Iterator[str]:
    """Yield a TSV header and a row for each pair. Pairs are numbered from 1 in each corpus."""
    yield "\t".join(("reason", "corpus", "pair", *train.pair))
    for corpus, corpus_statuses in zip(train.corpora, statuses, strict=True):
        name = normalize_line(os.fsencode(corpus.paths[0]).decode(errors="replace"))
        is_removed = (corpus_statuses != KEPT) & (corpus_statuses != HELD_OUT)
        indices = np.flatnonzero(is_removed)
        for index, (source, target) in zip(
            indices, _iter_selected(corpus, is_removed), strict=False
        ):
            reason = STATUS_NAMES[corpus_statuses[index]]
            yield f"{reason}\t{name}\t{index + 1}\t{source}\t{target}"
