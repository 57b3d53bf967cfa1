"""Facts that qualify a report's scores."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from ...io.typed_json import read_json
from .measures import MIN_TRAINED_BLEU, describe_undertraining
from .schema import DistillationCounts, OverlapResults, Report, SystemResults
from .texts import TrainingRun

_DISTILLATION_KEYS = "num_pairs", "num_original_targets"


def count_original_targets(out: Path, runs: Sequence[TrainingRun]) -> DistillationCounts | None:
    """Return each seed's counts from distilled.json, or None if its training data has none."""
    records = []
    for run in runs:
        data = Path(read_json(run.directory / "train.json")["command"][1])
        # Only the directory's name is used, because the experiment may have been moved.
        path = out / "shared" / data.parent.name / data.name / "distilled.json"
        records.append(read_json(path) if path.is_file() else {})
    if not all(key in record for record in records for key in _DISTILLATION_KEYS):
        return None
    return DistillationCounts(
        num_pairs=[record["num_pairs"] for record in records],
        num_original_targets=[record["num_original_targets"] for record in records],
    )


def build_notes(results: Report) -> list[str]:
    notes, systems = [], results["systems"]
    if len(systems) == 1 and systems[0]["bleu"]["mean"] < MIN_TRAINED_BLEU:
        notes.append(describe_undertraining([systems[0]["name"]]))  # else the verdicts say so
    if names := results["unfinished"]:
        notes.append(f"Left out, because a run has not finished: {', '.join(names)}.")
    notes += _describe_overlap(results["split"], results["sentences"], results["overlap"])
    for test in results["test_sets"]:
        notes += [f"On {test['name']}: {system['verdict']}" for system in test["systems"][1:]]
        notes += _describe_overlap(test["name"], test["sentences"], test["overlap"])
    notes += _describe_lengths(systems)
    if names := [name for name, flags in results["flags"].items() if "--bert-kd" in flags]:
        notes.append(
            f"The validation NLL of {', '.join(names)} is per word piece of BERT, so it does not "
            "compare with that of another vocabulary."
        )
    for system in systems:
        if counts := system["distillation"]:
            by_seed = " / ".join(f"{count:,}" for count in counts["num_original_targets"])
            notes.append(
                f"{system['name']}: {by_seed} of {counts['num_pairs'][0]:,} distilled pairs"
                f"{' (by seed)' if results['seeds'] > 1 else ''} keep their original target, "
                "because the teacher's translation reached the length limit."
            )
    return notes


def _describe_overlap(name: str, sentence_count: int, overlap: OverlapResults) -> Iterator[str]:
    if overlap_count := overlap["sentences"]:
        note = (
            f"{overlap_count:,} of {sentence_count:,} {name} pairs also occur in "
            "the training data, which inflates the scores."
        )
        if remaining_scores := overlap["systems"]:
            scores = ", ".join(
                f"{system['name']} {system['bleu']['mean']:.2f}" for system in remaining_scores
            )
            note += f" BLEU on the other {sentence_count - overlap_count:,}: {scores}."
        yield note


def _describe_lengths(systems: Sequence[SystemResults]) -> Iterator[str]:
    if names := [system["name"] for system in systems if False in system["converged"]]:
        yield (
            f"Validation NLL had not stopped improving for {', '.join(names)}; a higher --updates "
            "trains further."
        )
    lengthened: dict[int, list[str]] = {}
    for system in systems:
        if (initial := system["initial_updates"]) and set(system["updates"]) != {initial}:
            lengthened.setdefault(initial, []).append(system["name"])
    for initial, names in lengthened.items():
        yield (
            f"The warm-up, EMA and training phases of {', '.join(names)} are those of the first "
            f"length, {initial:,} updates."
        )
