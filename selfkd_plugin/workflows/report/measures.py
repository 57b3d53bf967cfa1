"""Summaries of a metric over seeds, and the significance of a BLEU difference."""

from collections.abc import Sequence
from statistics import fmean, stdev

from ...metrics.comparison import Comparison
from ...metrics.significance import compute_seed_p_value
from .schema import MetricSummary

SIGNIFICANCE_LEVEL = 0.05
MIN_TRAINED_BLEU = 1.0


def summarize_scores(scores: Sequence[float]) -> MetricSummary:
    """Return the mean and the standard deviation of one system's scores, one for each seed."""
    std = stdev(scores) if len(scores) > 1 else None
    return {"mean": fmean(scores), "spread": std, "by_seed": list(scores)}


def summarize_comparison(comparison: Comparison, index: int) -> MetricSummary:
    """Summarize system `index`. Each system after the first also gets its gain and p-values."""
    scores = comparison.scores[index]
    if index == 0:
        return summarize_scores(scores)
    gains = [
        score - baseline_score
        for score, baseline_score in zip(scores, comparison.scores[0], strict=True)
    ]
    return {
        **summarize_scores(scores),
        "gain": fmean(gains),
        "p_sentences": comparison.p_values[index],
        "p_seeds": compute_seed_p_value(gains) if len(gains) > 1 else None,
    }


def describe_undertraining(names: Sequence[str]) -> str:
    verb = "is" if len(names) == 1 else "are"
    return (
        f"{' and '.join(names)} {verb} undertrained (BLEU below {MIN_TRAINED_BLEU:g}); "
        "train with more --updates or more data."
    )


def describe_significance(name: str, bleu: MetricSummary, first_name: str) -> str:
    """Describe whether the gain in `bleu` is significant over sentences and over seeds."""
    gain, p_sentences, p_seeds = bleu["gain"], bleu["p_sentences"], bleu["p_seeds"]
    assert p_sentences is not None  # only the first system has none
    if max(bleu["mean"], bleu["mean"] - gain) < MIN_TRAINED_BLEU:
        return f"No verdict: {describe_undertraining([name, first_name])}"
    text = f"{name} is {abs(gain):.2f} BLEU {'above' if gain >= 0 else 'below'} {first_name}."
    sentence_noise = f"the noise of the choice of sentences (p = {p_sentences:.3f})"
    if p_sentences >= SIGNIFICANCE_LEVEL:
        return f"{text} That is within {sentence_noise}."
    text += f" That exceeds {sentence_noise}"
    if p_seeds is None:
        return f"{text}, but one seed cannot show whether it exceeds the noise of training."
    if p_seeds >= SIGNIFICANCE_LEVEL:
        return f"{text}, but is within the noise between seeds (p = {p_seeds:.3f})."
    return f"{text} and the noise between seeds (p = {p_seeds:.3f})."
