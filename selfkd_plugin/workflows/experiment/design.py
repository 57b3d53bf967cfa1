"""The options of `selfkd experiment`, and their resolution for a corpus and a machine."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import cast

from ...errors import UserError, format_flag_name
from ...inference.moses import has_raw_references
from ...processes import count_available_cores
from ...text.corpus import CorpusSplit
from ...text.manifest import Manifest, is_test_entry
from ...text.raw import CorpusArgument, RawText
from ..vocabulary_options import VocabularyOptions
from ..vocabulary_reuse import ReusedVocabulary
from .corpora import PreparedData as PreparedData
from .corpora import read_prepared_corpora, read_raw_corpora, read_test_sets
from .evaluation_data import EvaluationData
from .history import (
    DataSettings,
    ExperimentRecord,
    SystemRequest,
    has_results,
    read_experiment_record,
)
from .presets import (
    SCHEDULES,
    SIZE_PRESETS,
    build_training_flags,
    get_default_schedule,
    get_default_size,
)
from .selection import check_until_converged, select_systems
from .systems import TEST_SETS_DIRECTORY, System, parse_system, split_flags


@dataclass(frozen=True)
class Design:
    """The flags of `selfkd experiment`. None selects a default for the corpus and the device."""

    text: RawText | PreparedData
    out: str | Path
    systems: Sequence[str] = ("baseline", "selfkd")
    seeds: int = 1
    size: str | None = None
    schedule: str | None = None
    updates: int | None = None
    flags: str = ""
    subword: str | None = None
    vocab_size: int | None = None
    beam: int = 4
    jobs: int | None = None
    cpu: bool = False
    comet: str | None = None
    keep_overlap: bool = False
    vocab_from: str | Path | None = None
    subword_model: str | Path | None = None
    moses: bool | None = None
    until_converged: bool = False
    test_sets: Mapping[str, CorpusArgument] = field(default_factory=dict)

    @property
    def data_path(self) -> Path | None:
        """The value of --data."""
        return Path(self.text.path) if isinstance(self.text, PreparedData) else None


@dataclass(frozen=True)
class ExperimentSetup:
    design: Design
    text: RawText
    corpus_splits: list[CorpusSplit]  # without the training text of --data
    test_sets: dict[str, EvaluationData]
    systems: list[System]  # with the flags of their first length
    max_updates: dict[str, int]  # by system name
    data: DataSettings
    test_checksums: dict[str, str]  # separate from `data`: a test set may be added later
    gpus: list[str]
    jobs: int
    requests: dict[str, SystemRequest]  # by system name
    record: ExperimentRecord | None  # as read before this run; None for a new directory
    has_started: bool  # whether a checkpoint or a teacher's data depends on the training pairs

    @property
    def out(self) -> Path:
        return Path(self.design.out)

    @property
    def training_data(self) -> Path:
        return self.design.data_path or self.out / "data"

    @property
    def splits(self) -> list[str]:
        return ["valid", "test"] if self.text.test else ["valid"]

    @property
    def seeds(self) -> range:
        return range(1, self.design.seeds + 1)

    @property
    def baseline(self) -> System:
        return next(system for system in self.systems if system.name == "baseline")

    @property
    def keep_overlap(self) -> bool | None:
        """The value to record. None if the data predates the flag, and so has kept the overlap."""
        predates_flag = self.record and self.record["keep_overlap"] is None
        return None if predates_flag and self.has_data else self.design.keep_overlap

    @property
    def has_data(self) -> bool:
        return self.has_started or (self.out / "data").exists()

    @property
    def is_prepared(self) -> bool:
        manifest = Manifest.read(self.out / "data")
        if manifest is None or not manifest.is_complete(self.out / "data"):
            return False
        return (
            not self.test_checksums or manifest.checksums == self.data["text"] | self.test_checksums
        )

    @property
    def excluded_tests(self) -> dict[str, str]:
        """The checksums of the test text whose pairs are dropped from the training data."""
        if self.record and (self.has_started or self.is_prepared):
            return self.record["excluded_tests"]
        return self.test_checksums

    def get_run_directory(self, name: str, seed: int) -> Path:
        return self.out / name / f"seed{seed}"


def resolve_design(design: Design) -> ExperimentSetup:
    """Validate `design`, read its corpora once, and resolve every default."""
    _check_design(design)
    out = Path(design.out)
    vocabulary = VocabularyOptions(
        design.subword, design.vocab_size, design.vocab_from, design.subword_model, design.moses
    )
    reused: ReusedVocabulary | None
    if isinstance(design.text, PreparedData):
        path, text = Path(design.text.path), design.text.open_text()
        reused = ReusedVocabulary(path, text.languages, design.subword_model, moses=False)
        corpora = read_prepared_corpora(path, text, design.subword_model)
        uses_moses = has_raw_references(path) if design.moses is None else design.moses
    else:
        text, reused = design.text, vocabulary.open_reused(design.text)
        if reused and not reused.is_joint:
            raise UserError(
                f"--vocab-from {design.vocab_from} has a dictionary for each language, "
                "and the systems of an experiment need a joint one"
            )
        corpora = read_raw_corpora(text, design.subword_model)
        uses_moses = bool(reused and reused.uses_moses)
    test_sets = {
        name: EvaluationData(
            out / TEST_SETS_DIRECTORY / name,
            design.data_path or out / "data",
            text,
            test.splits,
            test.checksums,
            design.subword_model if design.data_path else None,
            uses_moses and not any(split.corpora[0].is_decoded for split in test.splits),
        )
        for name, test in read_test_sets(text, design.test_sets, design.subword_model).items()
    }
    gpus = [] if design.cpu else _list_visible_gpus()
    size_name = design.size or get_default_size(corpora.word_count, bool(gpus))
    size = SIZE_PRESETS[size_name]
    schedule = design.schedule or get_default_schedule(size_name, bool(gpus))
    updates = design.updates or round(size.updates * SCHEDULES[schedule])

    record = read_experiment_record(out)
    has_started = bool(record) and (has_results(out) or any(out.glob("shared/*/data")))
    parse = partial(
        parse_system,
        size=size,
        shared_flags=split_flags(design.flags),
        multilingual=text.multilingual,
        get_preset_flags=partial(build_training_flags, is_joint=not reused or reused.is_joint),
    )
    request = SystemRequest("", design.flags, design.size, design.schedule, design.updates)
    selection = select_systems(
        design.systems, parse, updates, request, text.multilingual, out if has_started else None
    )
    if design.until_converged:
        check_until_converged(selection.systems)

    default_vocab_size = size.vocab_size * (1 + (len(text.pairs) > 1))
    if record and (has_started or (out / "data").exists()):
        default_vocab_size = record["data"]["--vocab-size"] or default_vocab_size
    checksums = corpora.checksums
    test_checksums = {name: checksums[name] for name in checksums if is_test_entry(name)}
    data: DataSettings = {
        "languages": ["-".join(pair) for pair in text.pairs],
        "--subword": reused.subword if reused else vocabulary.backend,
        "--vocab-size": 0 if reused else design.vocab_size or default_vocab_size,
        "text": {name: checksums[name] for name in checksums if name not in test_checksums},
    }
    options = text.settings | (reused.settings if reused else vocabulary.moses_settings)
    if design.data_path:
        options = {"data": options["vocab_from"]}
    data = cast(DataSettings, data | {format_flag_name(name): options[name] for name in options})
    return ExperimentSetup(
        design,
        text,
        corpora.splits,
        test_sets,
        selection.systems,
        selection.max_updates,
        data,
        test_checksums,
        gpus,
        design.jobs or len(gpus) or count_available_cores(),
        selection.requests,
        record,
        has_started,
    )


def _check_design(design: Design) -> None:
    if design.size not in (None, *SIZE_PRESETS):
        raise UserError(f"--size must be one of {', '.join(SIZE_PRESETS)}, got {design.size!r}")
    if design.schedule not in (None, *SCHEDULES):
        raise UserError(
            f"--schedule must be one of {', '.join(SCHEDULES)}, got {design.schedule!r}"
        )
    if design.schedule and design.updates:
        raise UserError(
            f"--schedule {design.schedule} and --updates {design.updates} are mutually exclusive"
        )
    if design.seeds < 1:
        raise UserError(f"--seeds must be >= 1, got {design.seeds}")
    if not design.systems:
        raise UserError("--systems must name at least one system")
    if design.comet and find_spec("comet") is None:
        raise UserError("--comet needs `pip install unbabel-comet`")
    if design.data_path:
        for name in "subword", "vocab_size", "vocab_from", "keep_overlap":
            if getattr(design, name):
                raise UserError(
                    f"{format_flag_name(name)} cannot be combined with --data {design.data_path}, "
                    "which is used as it is"
                )
        if design.moses is not None and not design.test_sets:
            raise UserError("with --data, --moses and --no-moses apply only to --test NAME=CORPUS")


def _list_visible_gpus() -> list[str]:
    import torch

    device_count = torch.cuda.device_count()
    if visible_devices := os.environ.get("CUDA_VISIBLE_DEVICES"):
        return visible_devices.split(",")[:device_count]
    return [str(index) for index in range(device_count)]
