"""Hypotheses and their scores, and combining those of a text's sentences. No torch."""

import heapq
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean


@dataclass(frozen=True)
class Score:
    """The model's score of a target, given its source."""

    value: float  # ranks hypotheses; higher is better
    log_prob: float  # the sum of the natural log-probabilities of the tokens and EOS
    length: int  # the token count, with EOS

    @classmethod
    def from_log_prob(cls, log_prob: float, length: int, lenpen: float) -> "Score":
        """Normalise as beam search does."""
        return cls(log_prob / length**lenpen, log_prob, length)


@dataclass(frozen=True)
class Hypothesis:
    text: str
    truncated_length: int | None  # the token limit that ended the search; None if EOS ended it
    score: Score | None = None  # may be None unless scores were requested, or `nbest` > 1


def combine_hypotheses(
    parts: Sequence[Sequence[Hypothesis]],
    join_texts: Callable[[list[str]], str],
    nbest: int,
    are_samples: bool,
) -> list[Hypothesis]:
    """Return the hypotheses of a text, each of which takes one hypothesis from each of `parts`.

    Sample i joins the i-th sample of each part. Otherwise the result is the `nbest` combinations
    with the highest mean score. No parts give one hypothesis, whose score is 0.
    """
    if are_samples and parts:
        combinations: Sequence[Sequence[Hypothesis]] = list(zip(*parts, strict=True))
    else:
        combinations = _find_best_combinations(parts, nbest)
    return [
        Hypothesis(
            join_texts([part.text for part in combination]),
            max(filter(None, (part.truncated_length for part in combination)), default=None),
            _combine_scores([part.score for part in combination]),
        )
        for combination in combinations
    ]


def _find_best_combinations(
    parts: Sequence[Sequence[Hypothesis]], nbest: int
) -> list[list[Hypothesis]]:
    """Each of `parts` is sorted by descending score."""
    # The total score, and the (part, rank) pairs that differ from the best combination.
    beam: list[tuple[float, tuple[tuple[int, int], ...]]] = [(0.0, ())]
    for index, part in enumerate(parts):
        values = [hypothesis.score.value if hypothesis.score else 0.0 for hypothesis in part]
        extensions = (
            (total + value, (*ranks, (index, rank)) if rank else ranks)
            for position, (total, ranks) in enumerate(beam, 1)
            for rank, value in enumerate(values[: nbest // position])
        )
        beam = heapq.nlargest(nbest, extensions, key=lambda entry: entry[0])
    return [
        [part[ranks.get(index, 0)] for index, part in enumerate(parts)]
        for ranks in (dict(pairs) for _, pairs in beam)
    ]


def _combine_scores(optional_scores: Sequence[Score | None]) -> Score | None:
    scores = [score for score in optional_scores if score]
    if len(scores) < len(optional_scores):
        return None
    return Score(
        fmean(score.value for score in scores) if scores else 0.0,
        sum((score.log_prob for score in scores), 0.0),
        sum(score.length for score in scores),
    )
