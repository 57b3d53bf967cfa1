"""Scores of several systems, with p-values against the first."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .scorers import Scorer, SentenceStatistics


@dataclass(frozen=True)
class SystemScore:
    """One system's scores. The p-values are against the first system, which has none."""

    name: str
    bleu: float
    chrf: float
    bleu_signature: str
    chrf_signature: str
    bleu_p_value: float | None = None
    chrf_p_value: float | None = None
    others: dict[str, float] | None = None  # further scores, by their labels


class Comparison(NamedTuple):
    scores: list[list[float]]  # by system and seed
    p_values: list[float | None]  # of each system's mean against the first's
    signature: str


def compare_systems(
    scorer: Scorer, systems: Sequence[Sequence[SentenceStatistics]], paired_bootstrap: bool = False
) -> Comparison:
    """Score the statistics of each system and seed, and test each system against the first.

    The test is approximate randomization, or sacreBLEU's bootstrap if `paired_bootstrap` is set.
    """
    scores = [
        [scorer.compute_score(stats.compute_totals()) for stats in seeds] for seeds in systems
    ]
    p_values: list[float | None] = [None]
    signature = scorer.get_signature()
    if len(systems) > 1:
        from . import significance  # imports numpy

        compute_p_value = (
            significance.compute_bootstrap_p_value
            if paired_bootstrap
            else significance.compute_randomization_p_value
        )
        p_values += [compute_p_value(scorer, systems[0], system) for system in systems[1:]]
        signature.update("bs" if paired_bootstrap else "ar", significance.NUM_TRIALS)
        signature.update("seed", significance.SEED)
    return Comparison(scores, p_values, str(signature))
