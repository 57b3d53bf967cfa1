"""Paired significance tests: over sentences, and over training seeds.

A system is a sequence of statistics, one for each seed, and its score is the mean over them.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from .scorers import Scorer, SentenceStatistics

NUM_TRIALS = 1000
SEED = 12345  # sacreBLEU's default, so that its tests draw the same samples
_TIE_TOLERANCE = 1e-9
# numpy draws booleans 32 at a time, so blocks of 32 trials equal one draw of all trials.
_TRIALS_PER_BLOCK = 32


def compute_randomization_p_value(
    scorer: Scorer, baseline: Sequence[SentenceStatistics], system: Sequence[SentenceStatistics]
) -> float:
    """Return the two-sided p-value of paired approximate randomization.

    Each trial swaps the two systems' outputs for a random half of the sentences. The p-value is
    valid for a test set of any size. Ties count against significance: equal outputs give 1.
    """
    baseline_totals, system_totals = (
        np.array([statistics.compute_totals() for statistics in seeds])
        for seeds in (baseline, system)
    )
    differences = _stack_seeds(system)  # (num_seeds, num_sentences, width)
    for seed_differences, statistics in zip(differences, baseline, strict=True):
        seed_differences -= _view_rows(statistics)

    def compute_difference(swapped: np.ndarray) -> float:
        shift = swapped @ differences
        return _compute_score_difference(scorer, baseline_totals + shift, system_totals - shift)

    num_sentences = len(baseline[0])
    null_differences = np.array(
        [compute_difference(mask) for mask in _draw_swap_masks(num_sentences)]
    )
    return _compute_tail_probability(null_differences, compute_difference(np.zeros(num_sentences)))


def compute_bootstrap_p_value(
    scorer: Scorer, baseline: Sequence[SentenceStatistics], system: Sequence[SentenceStatistics]
) -> float:
    """Return the p-value of `sacrebleu --paired-bs`, which is about half of a two-sided one."""
    baseline_rows, system_rows = _stack_seeds(baseline), _stack_seeds(system)

    def compute_difference(counts: np.ndarray) -> float:
        return _compute_score_difference(scorer, counts @ baseline_rows, counts @ system_rows)

    size, rng = len(baseline[0]), np.random.default_rng(SEED)
    samples = (rng.choice(size, size) for _ in range(NUM_TRIALS))
    null_differences = np.array(
        [compute_difference(np.bincount(sample, minlength=size)) for sample in samples]
    )
    return _compute_tail_probability(
        null_differences - null_differences.mean(), compute_difference(np.ones(size))
    )


def compute_seed_p_value(differences: Sequence[float]) -> float:
    """Return the two-sided p-value of Student's t-test that `differences` have a mean of 0."""
    from scipy.stats import ttest_1samp

    if np.ptp(differences) < _TIE_TOLERANCE:  # the t statistic is undefined without variance
        return float(abs(differences[0]) < _TIE_TOLERANCE)
    return float(ttest_1samp(differences, 0).pvalue)


def _draw_swap_masks(num_sentences: int) -> Iterator[np.ndarray]:
    rng = np.random.default_rng(SEED)
    for start in range(0, NUM_TRIALS, _TRIALS_PER_BLOCK):
        shape = min(_TRIALS_PER_BLOCK, NUM_TRIALS - start), num_sentences
        yield from rng.integers(2, size=shape, dtype=bool)


def _view_rows(statistics: SentenceStatistics) -> np.ndarray:
    return np.frombuffer(statistics.values, np.intc).reshape(-1, statistics.width)


def _stack_seeds(seeds: Sequence[SentenceStatistics]) -> np.ndarray:
    return np.array([_view_rows(statistics) for statistics in seeds], dtype=float)


def _compute_score_difference(
    scorer: Scorer, first_totals: np.ndarray, second_totals: np.ndarray
) -> float:
    """Return the absolute difference of two mean scores. Totals are (num_seeds, width)."""
    first, second = (
        sum(map(scorer.compute_score, totals.tolist())) for totals in (first_totals, second_totals)
    )
    return abs(first - second) / len(first_totals)


def _compute_tail_probability(null_differences: np.ndarray, observed_difference: float) -> float:
    return (int((null_differences >= observed_difference - _TIE_TOLERANCE).sum()) + 1) / (
        len(null_differences) + 1
    )
