"""BLEU by source length."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from statistics import fmean

from ..metrics.scorers import BleuScorer, Scorer, SentenceStatistics
from .plots import Table

BUCKET_EDGES = 15, 30, 45
BUCKET_LABELS = "under 15", "15-29", "30-44", "45 and over"


def compute_bleu_by_length(
    lengths: Sequence[int],
    references: Sequence[str],
    systems: Mapping[str, Sequence[Sequence[str]]],
    tokenizer: str,
) -> Table:
    """Return BLEU by source length. `systems` maps a name to the hypotheses of each seed."""
    scorer = BleuScorer(tokenizer)
    statistics = {
        name: scorer.extract_statistics([references], seeds) for name, seeds in systems.items()
    }
    return build_length_table(lengths, scorer, statistics)


def build_length_table(
    lengths: Sequence[int], scorer: Scorer, systems: Mapping[str, Sequence[SentenceStatistics]]
) -> Table:
    """Return the mean BLEU over each system's seeds, for each bucket of source `lengths`."""
    buckets: list[list[int]] = [[] for _ in BUCKET_LABELS]
    for index, length in enumerate(lengths):
        buckets[bisect_right(BUCKET_EDGES, length)].append(index)

    def score_bucket(seeds: Sequence[SentenceStatistics], indices: list[int]) -> float | None:
        totals = (statistics.select_rows(indices).compute_totals() for statistics in seeds)
        return fmean(map(scorer.compute_score, totals)) if indices else None

    scores = {
        name: [score_bucket(seeds, indices) for indices in buckets]
        for name, seeds in systems.items()
    }
    return Table(
        "BLEU", "source subwords", BUCKET_LABELS, scores, [len(indices) for indices in buckets]
    )
