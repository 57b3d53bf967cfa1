"""The scores of several systems on one text: in full, and without the training pairs."""

from collections.abc import Iterable
from pathlib import Path

from ...metrics.comparison import Comparison, compare_systems
from ...metrics.scorers import ChrfScorer
from ...text.overlap import find_overlap
from .measures import summarize_comparison
from .schema import OverlapResults, SystemResults
from .texts import EvaluationTexts


class Evaluation:
    """Each system's BLEU and chrF on `texts`, compared with the first system's."""

    def __init__(self, texts: EvaluationTexts) -> None:
        self.texts = texts
        self.metrics = {
            "bleu": texts.extract_bleu_statistics(),
            "chrf": texts.extract_statistics(ChrfScorer()),
        }
        bleu, chrf = (
            compare_systems(scorer, list(statistics.values()))
            for scorer, statistics in self.metrics.values()
        )
        self.signatures = {"BLEU": bleu.signature, "chrF": chrf.signature}
        self.systems = _summarize_systems(texts.systems, bleu, chrf)

    def score_without_overlap(self, training_data: Path) -> OverlapResults:
        """Count the pairs that also occur in `training_data`, and score the other pairs alone."""
        in_training = [
            is_overlap
            for directory in self.texts.directories
            for is_overlap in find_overlap(directory, self.texts.split, training_data)
        ]
        indices = [index for index, is_overlap in enumerate(in_training) if not is_overlap]
        if not indices or not any(in_training):
            return {"sentences": sum(in_training), "systems": None}
        bleu, chrf = (
            compare_systems(
                scorer,
                [[seed.select_rows(indices) for seed in seeds] for seeds in systems.values()],
            )
            for scorer, systems in self.metrics.values()
        )
        systems = _summarize_systems(self.texts.systems, bleu, chrf)
        return {"sentences": sum(in_training), "systems": systems}


def _summarize_systems(
    names: Iterable[str], bleu: Comparison, chrf: Comparison
) -> list[SystemResults]:
    return [
        SystemResults(
            name=name,
            bleu=summarize_comparison(bleu, index),
            chrf=summarize_comparison(chrf, index),
        )
        for index, name in enumerate(names)
    ]
