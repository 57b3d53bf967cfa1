"""Combining the hypotheses of a text's sentences."""

import random
from itertools import product
from statistics import fmean

import pytest

from selfkd_plugin.inference.hypotheses import Hypothesis, Score, combine_hypotheses


def make_part(values):
    return [Hypothesis(str(rank), None, Score(x, 2 * x, 2)) for rank, x in enumerate(values)]


@pytest.mark.parametrize("nbest", [1, 2, 5, 200])
def test_best_combinations_equal_an_exhaustive_search(nbest):
    rng = random.Random(nbest)
    parts = [
        make_part(sorted((-rng.random() for _ in range(n)), reverse=True)) for n in (5, 1, 4, 5)
    ]
    scores = {
        "".join(part.text for part in combination): fmean(part.score.value for part in combination)
        for combination in product(*parts)
    }
    actual = combine_hypotheses(parts, "".join, nbest, are_samples=False)
    assert [x.text for x in actual] == sorted(scores, key=scores.get, reverse=True)[:nbest]
    assert [x.score.value for x in actual] == pytest.approx([scores[x.text] for x in actual])


def test_samples_are_joined_by_index_and_not_sorted():
    actual = combine_hypotheses([make_part([-3, -1]), make_part([-1, -1])], "".join, 2, True)
    assert actual == [
        Hypothesis("00", None, Score(-2, -8, 4)),
        Hypothesis("11", None, Score(-1, -4, 4)),
    ]
