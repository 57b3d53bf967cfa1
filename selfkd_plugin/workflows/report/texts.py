"""The references and translations that a report scores."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from ...metrics.scorers import BleuScorer, Scorer, SentenceStatistics
from ...metrics.tokenizers import choose_tokenizer
from ...text.data_directory import DataDirectory, get_hypothesis_filename
from ...text.manifest import Manifest
from ...text.reading import read_lines
from ..multilingual_score import find_translated_directions


@dataclass(frozen=True)
class TrainingRun:
    directory: Path
    seconds: float  # core-seconds or GPU-seconds
    teacher_seconds: float
    updates: int | None = None
    initial_updates: int | None = None  # the length that its warm-up and EMA were derived from
    has_converged: bool | None = None  # None if its validation NLL is missing or not finite


RunsBySystem = Mapping[str, Sequence[TrainingRun]]


@dataclass(frozen=True)
class ReportInputs:
    """What a report covers besides the current runs on the splits of data/."""

    training_data: Path
    # By name: the path of its text in the experiment, which is that of its translations in a run.
    test_sets: Mapping[str, Path] = field(default_factory=dict)
    # By system name, and then by the name of the length.
    archived_runs: Mapping[str, RunsBySystem] = field(default_factory=dict)
    unfinished_systems: Sequence[str] = ()


class MetricStatistics(NamedTuple):
    scorer: Scorer
    systems: dict[str, list[SentenceStatistics]]  # by name and seed


class EvaluationTexts:
    """A split and each run's translation of it. Several directions are concatenated."""

    def __init__(
        self, data: Path, split: str, runs: RunsBySystem, subdirectory: Path = Path()
    ) -> None:
        """The translations are in `subdirectory` of each run's directory."""
        self.split, manifest = split, Manifest.read(data)
        self.multilingual = bool(manifest and manifest.language_pairs)
        first_run_directory = next(iter(runs.values()))[0].directory / subdirectory
        self.directories = (
            find_translated_directions(data, first_run_directory, split)
            if self.multilingual
            else [DataDirectory.open(data)]
        )
        self.sources = _read_files(
            [
                directory.get_reference_path(split, directory.source)
                for directory in self.directories
            ]
        )
        self.references: list[str] = []
        self._tokenizer_spans: list[tuple[str, slice]] = []
        names = []
        for directory in self.directories:
            start = len(self.references)
            lines = list(read_lines(directory.get_reference_path(split)))
            self.references += lines
            tokenizer = choose_tokenizer(directory.target, lines)
            self._tokenizer_spans.append((tokenizer, slice(start, len(self.references))))
            direction = (directory.source, directory.target) if self.multilingual else None
            names.append(get_hypothesis_filename(split, direction))
        self.systems = {
            system: [
                _read_files([run.directory / subdirectory / name for name in names])
                for run in seeds
            ]
            for system, seeds in runs.items()
        }

    def extract_statistics(self, scorer: Scorer, span: slice = slice(None)) -> MetricStatistics:
        outputs = [lines[span] for seeds in self.systems.values() for lines in seeds]
        statistics = iter(scorer.extract_statistics([self.references[span]], outputs))
        return MetricStatistics(
            scorer,
            {name: [next(statistics) for _ in seeds] for name, seeds in self.systems.items()},
        )

    def extract_bleu_statistics(self) -> MetricStatistics:
        """Tokenize each direction for its target language. The signature lists the tokenizers."""
        scorers = {name: BleuScorer(name) for name in dict(self._tokenizer_spans)}
        result, *others = (
            self.extract_statistics(scorers[name], span) for name, span in self._tokenizer_spans
        )
        for other in others:
            for name, seeds in result.systems.items():
                for statistics, addition in zip(seeds, other.systems[name], strict=True):
                    statistics.values += addition.values
        signatures = sorted(scorer.metric.tokenizer_signature for scorer in scorers.values())
        scorer = next(iter(scorers.values()))
        scorer.metric.tokenizer_signature = "+".join(signatures)
        return MetricStatistics(scorer, result.systems)


def _read_files(paths: Sequence[Path]) -> list[str]:
    return list(chain.from_iterable(map(read_lines, paths)))
