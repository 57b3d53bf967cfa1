import json

import pytest

from selfkd_plugin.workflows.report import TrainingRun
from selfkd_plugin.workflows.report.curves import MAX_POINTS, get_learning_curves
from selfkd_plugin.workflows.report.measures import describe_significance


def write_runs(tmp_path, *seeds):
    """Write one train.log per seed, from its validation NLL after updates 1, 2, ..."""
    for seed, values in enumerate(seeds):
        (tmp_path / str(seed)).mkdir()
        stats = [
            {"valid_nll_loss": str(nll), "valid_num_updates": str(update)}
            for update, nll in enumerate(values, 1)
        ]
        log = "".join(f"now | INFO | valid | {json.dumps(record)}\n" for record in stats)
        (tmp_path / str(seed) / "train.log").write_text(log)
    return [TrainingRun(tmp_path / str(seed), 0, 0) for seed in range(len(seeds))]


@pytest.mark.parametrize("count", [1, 40, 41, 100])
def test_curve_and_nll_end_at_last_validation(tmp_path, count):
    actual = get_learning_curves(
        write_runs(tmp_path, [9] * (count - 1) + [2], [9] * (count - 1) + [4])
    )
    curve = actual["curves"]["valid_nll_loss"]
    assert (curve[-1], actual["valid_nll"]["by_seed"]) == ((count, 3), [2, 4])
    assert min(count, MAX_POINTS // 2) <= len(curve) <= MAX_POINTS


@pytest.mark.parametrize("second", [[], [3, "nan"], [3, "inf"]])
def test_nll_is_none_if_any_seed_lacks_a_finite_value(tmp_path, second):
    assert get_learning_curves(write_runs(tmp_path, [3, 2], second))["valid_nll"] is None


@pytest.mark.parametrize(
    ("p_sentences", "p_seeds", "expected"),
    [
        (0.2, 0.01, "within the noise of the choice of sentences"),
        (0.01, None, "one seed cannot show"),
        (0.01, 0.2, "but is within the noise between seeds"),
        (0.01, 0.01, "(p = 0.010) and the noise between seeds"),
    ],
)
def test_significance_requires_both_sentence_and_seed_tests(p_sentences, p_seeds, expected):
    bleu = {"mean": 0.5, "gain": -1, "p_sentences": p_sentences, "p_seeds": p_seeds}
    verdict = describe_significance("a", bleu, "b")
    assert verdict.startswith("a is 1.00 BLEU below b.")
    assert expected in verdict


@pytest.mark.parametrize("p_value", [0.001, 0.5])
def test_systems_near_zero_bleu_get_no_verdict(p_value):
    bleu = {"mean": 0.02, "gain": 0.01, "p_sentences": p_value, "p_seeds": p_value}
    verdict = describe_significance("a", bleu, "b")
    assert verdict.startswith("No verdict: a and b are undertrained")
    assert "noise" not in verdict
