"""Contrastive evaluation: how often a model scores a reference above a copy with one error."""

from collections.abc import Mapping, Sequence
from statistics import fmean

import torch
from torch import Tensor

from ..models.transformer import SelfKDTransformer
from ..modules.layout import PackedLayout
from ..text.contrastive import ContrastiveExample
from .plots import Table

AGREEMENT_ERROR_TYPE = "subj_verb_agreement"
MAX_DISTANCE = 15  # longer distances share one bucket


@torch.no_grad()
def compute_mean_log_probs(model: SelfKDTransformer, source: Tensor, target: Tensor) -> list[float]:
    """Return each right-padded `target`'s mean token log-probability given `source`."""
    layout = PackedLayout(target != model.decoder.padding_idx)
    tokens, encoder_output = layout.pack(target), model.encoder.encode(source)[0]
    logits = model.decoder.forward_teacher_forced(tokens, layout, encoder_output)
    return (layout.sum_per_sentence(logits.gather_log_probs(tokens)) / layout.lengths).tolist()


def build_accuracy_tables(
    examples: Sequence[ContrastiveExample], is_correct: Mapping[str, Sequence[bool]]
) -> list[Table]:
    """Return the accuracy by error type, and by subject-verb distance if `examples` have any.

    `is_correct` maps each system's name to its result on each example.
    """

    def build_table(heading: str, groups: Mapping[str, list[int]], ordered: bool) -> Table:
        accuracies = {
            name: [
                100 * fmean(results[index] for index in indices) if indices else None
                for indices in groups.values()
            ]
            for name, results in is_correct.items()
        }
        counts = [len(indices) for indices in groups.values()]
        return Table("accuracy (%)", heading, list(groups), accuracies, counts, ordered)

    labels = [*map(str, range(1, MAX_DISTANCE + 1)), f">{MAX_DISTANCE}"]
    by_error_type: dict[str, list[int]] = {}
    by_distance: dict[str, list[int]] = {label: [] for label in labels}
    for index, example in enumerate(examples):
        by_error_type.setdefault(example.error_type, []).append(index)
        distance = example.distance or 0
        if example.error_type == AGREEMENT_ERROR_TYPE and distance > 0:
            by_distance[labels[min(distance, len(labels)) - 1]].append(index)
    tables = [build_table("type", dict(sorted(by_error_type.items())), ordered=False)]
    if any(by_distance.values()):
        tables.append(build_table("subject-verb distance", by_distance, ordered=True))
    return tables
