"""Compute the scores of a report."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import NamedTuple, cast

from ...analysis.length import build_length_table
from ...metrics.scorers import ChrfScorer
from ..comet import CometScorer
from ..multilingual_score import score_directions
from .curves import get_learning_curves
from .evaluation import Evaluation
from .measures import describe_significance, summarize_scores
from .notes import build_notes, count_original_targets
from .schema import (
    DirectionResults,
    ExperimentMetadata,
    LengthResults,
    NamedTestResults,
    Report,
    SystemResults,
)
from .texts import EvaluationTexts, ReportInputs, RunsBySystem, TrainingRun


class SentenceDifference(NamedTuple):
    line_number: int
    chrf_gain: float
    source: str
    reference: str
    baseline_hypothesis: str
    hypothesis: str


def collect_results(
    out: Path,
    texts: EvaluationTexts,
    runs: RunsBySystem,
    metadata: ExperimentMetadata,
    comet: CometScorer | None,
    inputs: ReportInputs,
) -> Report:
    """Score the hypotheses of `runs`, and return the contents of report.json."""
    data, split, evaluation = out / "data", texts.split, Evaluation(texts)
    systems = _add_verdicts(evaluation.systems)
    for system, (name, seeds) in zip(systems, runs.items(), strict=True):
        _add_training_results(system, data, seeds)
        if comet:
            system["comet"] = summarize_scores(
                [
                    comet.score(texts.sources, lines, texts.references)
                    for lines in texts.systems[name]
                ]
            )
        system["teacher_minutes"] = round(fmean(run.teacher_seconds for run in seeds) / 60, 2)
        system["distillation"] = count_original_targets(out, seeds)
    lengths = [len(pieces) for pieces in texts.directories[0].subwords().encode(texts.sources)]
    length_table = build_length_table(lengths, *evaluation.metrics["bleu"])
    results: Report = {
        "directions": [f"{directory.source}-{directory.target}" for directory in texts.directories],
        "split": split,
        "sentences": len(texts.references),
        "seeds": len(systems[0]["bleu"]["by_seed"]),
        "signatures": evaluation.signatures | ({"COMET": comet.label} if comet else {}),
        "systems": systems,
        "length": cast(LengthResults, asdict(length_table)),
        "by_direction": _score_by_direction(data, split, runs) if texts.multilingual else None,
        "overlap": evaluation.score_without_overlap(inputs.training_data),
        "test_sets": [_score_named_test(out, name, runs, inputs) for name in inputs.test_sets],
        "earlier": list(_score_archived_runs(out, split, inputs)),
        "unfinished": list(inputs.unfinished_systems),
        "notes": [],
        **metadata,
    }
    results["notes"] = build_notes(results)
    return results


def _add_verdicts(systems: list[SystemResults]) -> list[SystemResults]:
    for index, system in enumerate(systems):
        name, first_name = system["name"], systems[0]["name"]
        system["verdict"] = (
            describe_significance(name, system["bleu"], first_name) if index else None
        )
    return systems


def _add_training_results(system: SystemResults, data: Path, seeds: Sequence[TrainingRun]) -> None:
    """Add the validation scores, the curves, the length and the cost of `seeds`."""
    name = system["name"]
    scorer, statistics = EvaluationTexts(data, "valid", {name: seeds}).extract_bleu_statistics()
    system["valid_bleu"] = summarize_scores(
        [scorer.compute_score(seed.compute_totals()) for seed in statistics[name]]
    )
    system["minutes"] = round(fmean(run.seconds for run in seeds) / 60, 2)
    learning_curves = get_learning_curves(seeds)
    system["valid_nll"] = learning_curves["valid_nll"]
    system["curves"] = learning_curves["curves"]
    system["updates"] = [run.updates for run in seeds]
    system["initial_updates"] = seeds[0].initial_updates
    system["converged"] = [run.has_converged for run in seeds]


def _score_named_test(
    out: Path, name: str, runs: RunsBySystem, inputs: ReportInputs
) -> NamedTestResults:
    path = inputs.test_sets[name]
    evaluation = Evaluation(EvaluationTexts(out / path, "test", runs, path))
    return {
        "name": name,
        "sentences": len(evaluation.texts.references),
        "signatures": evaluation.signatures,
        "systems": _add_verdicts(evaluation.systems),
        "overlap": evaluation.score_without_overlap(inputs.training_data),
    }


def _score_archived_runs(out: Path, split: str, inputs: ReportInputs) -> Iterator[SystemResults]:
    """Yield each earlier length, against the first system at the same updates and seeds, if any."""

    def list_updates_by_seed(seeds: Sequence[TrainingRun]) -> list[tuple[str, int | None]]:
        return [(run.directory.name, run.updates) for run in seeds]

    first_name = next(iter(inputs.archived_runs), "")
    for name, runs_by_length in inputs.archived_runs.items():
        for length_name, seeds in runs_by_length.items():
            runs = {name: seeds}
            for other in inputs.archived_runs[first_name].values():
                if list_updates_by_seed(other) == list_updates_by_seed(seeds):
                    runs = {first_name: other} | {name: seeds}
            system = Evaluation(EvaluationTexts(out / "data", split, runs)).systems[-1]
            _add_training_results(system, out / "data", seeds)
            del system["curves"]
            system["directory"] = f"{name}/{length_name}"
            system["test_sets"] = {}
            for test_name, path in inputs.test_sets.items():
                texts = EvaluationTexts(out / path, "test", runs, path)
                system["test_sets"][test_name] = Evaluation(texts).systems[-1]["bleu"]
            yield system


def _score_by_direction(data: Path, split: str, runs: RunsBySystem) -> list[DirectionResults]:
    """Return the multilingual table, each number a mean over the seeds."""
    tables = []
    for seed in zip(*runs.values(), strict=True):
        scores = score_directions(data, [run.directory for run in seed], split)
        tables.append([*scores.directions, *scores.summary])
    return [
        DirectionResults(
            label=rows[0].label,
            with_13a=_average_over_seeds(row.with_13a for row in rows),
            with_own_tokenizer=_average_over_seeds(row.with_own_tokenizer for row in rows),
        )
        for rows in zip(*tables, strict=True)
    ]


def _average_over_seeds(scores: Iterable[Iterable[float | None]]) -> list[float | None]:
    """Reduce (seed, system) to (system,). The mean is None if any seed's score is None."""
    return [None if None in values else fmean(values) for values in zip(*scores, strict=True)]


def find_largest_differences(
    texts: EvaluationTexts, name: str, count: int = 4
) -> list[SentenceDifference]:
    """Return the first seed's sentences that gain and lose most chrF against the first system."""
    scorer, baseline, hypotheses = (
        ChrfScorer(),
        next(iter(texts.systems.values()))[0],
        texts.systems[name][0],
    )
    baseline_scores, system_scores = (
        [scorer.compute_score(statistics.get_row(i)) for i in range(len(statistics))]
        for statistics in scorer.extract_statistics([texts.references], [baseline, hypotheses])
    )
    gains = [b - a for a, b in zip(baseline_scores, system_scores, strict=True)]
    ranked = sorted(range(len(gains)), key=gains.__getitem__, reverse=True)
    indices = [i for i in ranked[:count] if gains[i] > 0]
    indices += [i for i in ranked[-count:] if gains[i] < 0]
    return [
        SentenceDifference(
            i + 1, gains[i], texts.sources[i], texts.references[i], baseline[i], hypotheses[i]
        )
        for i in indices
    ]
