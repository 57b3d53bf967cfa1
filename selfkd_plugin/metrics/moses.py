"""The BLEU of older papers, which is computed on Moses tokens."""

import re
from collections.abc import Callable, Iterable, Sequence

from .scorers import BleuScorer


def _split_compounds(line: str) -> str:
    return re.sub(r"(\S)-(\S)", r"\1 ##AT##-##AT## \2", line)


_VARIANTS: dict[str, Callable[[str], str]] = {
    "BLEU (tokenised)": str,
    "BLEU (tokenised, lower-cased)": str.lower,
    "BLEU (tokenised, compound-split)": _split_compounds,
}


def load_moses_tokenizer(language: str) -> Callable[[str], str]:
    """Return a function that tokenizes one line. The language `none` leaves text unchanged."""
    if language == "none":
        return str
    from sacremoses import MosesTokenizer

    tokenizer = MosesTokenizer(language)
    return lambda line: tokenizer.tokenize(line, return_str=True)


def compute_tokenized_bleu(
    references: Sequence[Iterable[str]], systems: Sequence[Iterable[str]]
) -> dict[str, list[float]]:
    """Return each system's BLEU on tokenized text, by variant. Each text is iterated repeatedly."""
    scorer = BleuScorer("none", smooth_method="none")  # multi-bleu.perl does not smooth
    scores = {}
    for label, transform in _VARIANTS.items():
        statistics = scorer.extract_statistics(
            [map(transform, lines) for lines in references],
            [map(transform, lines) for lines in systems],
        )
        scores[label] = [
            scorer.compute_score(system_statistics.compute_totals())
            for system_statistics in statistics
        ]
    return scores
