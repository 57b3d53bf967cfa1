"""The structure of report.json. The keys are a stored format."""

from typing import TypedDict

Curve = list[tuple[int, float]]  # (update, mean over the seeds)


class _SeedScores(TypedDict):
    mean: float
    spread: float | None  # the standard deviation; None with one seed
    by_seed: list[float]


class MetricSummary(_SeedScores, total=False):
    """The optional keys compare a system with the first one."""

    gain: float
    p_sentences: float | None
    p_seeds: float | None


class DistillationCounts(TypedDict):
    """One value per seed."""

    num_pairs: list[int]
    num_original_targets: list[int]


class _SystemScores(TypedDict):
    name: str
    bleu: MetricSummary
    chrf: MetricSummary


class SystemResults(_SystemScores, total=False):
    """The entries under "overlap" have only the required keys."""

    valid_bleu: MetricSummary
    comet: MetricSummary
    minutes: float
    teacher_minutes: float
    verdict: str | None
    distillation: DistillationCounts | None
    valid_nll: MetricSummary | None
    curves: dict[str, Curve]
    updates: list[int | None]  # by seed
    initial_updates: int | None  # the length that its warm-up and EMA were derived from
    converged: list[bool | None]  # by seed; None if the validation NLL is missing or not finite
    directory: str  # under "earlier": where the runs are, in the experiment directory
    test_sets: dict[str, MetricSummary]  # under "earlier": BLEU on each named test set


class LearningCurves(TypedDict):
    valid_nll: MetricSummary | None
    curves: dict[str, Curve]


class LengthResults(TypedDict):
    """BLEU by source length: `rows` labels the buckets, and `counts` gives their sizes."""

    measure: str
    heading: str
    rows: list[str]
    systems: dict[str, list[float | None]]
    counts: list[int]
    ordered: bool


class DirectionResults(TypedDict):
    """BLEU of each system on one direction, or on a group of directions."""

    label: str
    with_13a: list[float | None]
    with_own_tokenizer: list[float | None]


class OverlapResults(TypedDict):
    sentences: int  # evaluation pairs that also occur in the training data
    systems: list[SystemResults] | None  # scores on the remaining pairs


class NamedTestResults(TypedDict):
    name: str
    sentences: int
    signatures: dict[str, str]
    systems: list[SystemResults]  # with the required keys and "verdict"
    overlap: OverlapResults


class ExperimentMetadata(TypedDict):
    device: str
    beam: int
    versions: dict[str, str]
    flags: dict[str, list[str]]  # by system name


class Report(ExperimentMetadata):
    directions: list[str]
    split: str
    sentences: int
    seeds: int
    signatures: dict[str, str]
    systems: list[SystemResults]
    length: LengthResults
    by_direction: list[DirectionResults] | None
    overlap: OverlapResults
    test_sets: list[NamedTestResults]
    earlier: list[SystemResults]  # the systems' scores before they were lengthened
    unfinished: list[str]  # the names of the systems that are left out
    notes: list[str]
