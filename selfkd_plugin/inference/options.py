"""The options of an inference engine, and the paths that it reads. No torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypedDict, cast, get_args

from ..errors import UserError, format_flag_name
from ..generation.option_ranges import Range, check_ranges
from ..io.paths import CheckpointPaths, split_checkpoint_paths

Precision = Literal["auto", "fp32", "bf16"]

DEFAULT_CHECKPOINT_FILE = "model.pt"
DEFAULT_BEAM, DEFAULT_SEED = 4, 1
_SEED_RANGE = Range(0, 2**32 - 1, is_integer=True)


class EngineKeywords(TypedDict, total=False):
    """The fields of `EngineOptions`, as the keyword arguments of `Translator` and the workflows."""

    cpu: bool
    beam: int
    lenpen: float
    ema: bool
    precision: Precision
    batch_size: int | None
    source: str | None
    target: str | None
    subword_model: str | Path | None
    teacher_path: str | Path | None
    candidates: int | None
    collapse_repeats: bool
    nbest: int
    sampling: bool
    sampling_topk: int | None
    sampling_topp: float | None
    temperature: float | None
    seed: int | None
    moses: bool | None
    tag: str | None
    shortlist: str | Path | None


@dataclass(frozen=True)
class EngineOptions:
    """The flags of `selfkd translate` that configure an engine, validated on construction."""

    cpu: bool = False
    beam: int = DEFAULT_BEAM
    lenpen: float = 1.0
    ema: bool = False
    precision: Precision = "auto"
    batch_size: int | None = None  # in sentences; None batches by token count
    source: str | None = None
    target: str | None = None
    subword_model: str | Path | None = None
    teacher_path: str | Path | None = None
    candidates: int | None = None
    collapse_repeats: bool = False
    nbest: int = 1  # hypotheses, or samples, for each sentence
    sampling: bool = False  # replaces beam search
    sampling_topk: int | None = None
    sampling_topp: float | None = None
    temperature: float | None = None  # None is 1
    seed: int | None = None  # None is DEFAULT_SEED
    moses: bool | None = None  # None follows the directory's manifest
    tag: str | None = None
    shortlist: str | Path | None = None

    @classmethod
    def from_keywords(cls, keywords: EngineKeywords) -> "EngineOptions":
        """Construct the options. None means the default, and that of `beam` fits `nbest`."""
        keywords = cast(EngineKeywords, {k: v for k, v in keywords.items() if v is not None})
        beam, nbest = keywords.get("beam"), keywords.get("nbest", 1)
        check_ranges(nbest=nbest)
        if keywords.get("sampling") and beam not in (None, 1):
            raise UserError(
                f"--sampling cannot be combined with --beam {beam}; --nbest sets the sample count"
            )
        defaults: EngineKeywords = {"beam": max(DEFAULT_BEAM, nbest)}
        return cls(**(defaults | keywords))

    def __post_init__(self) -> None:
        check_ranges(
            beam=self.beam,
            lenpen=self.lenpen,
            batch_size=self.batch_size,
            candidates=self.candidates,
            nbest=self.nbest,
            sampling_topk=self.sampling_topk,
            sampling_topp=self.sampling_topp,
            temperature=self.temperature,
        )
        if self.precision not in get_args(Precision):
            raise UserError(f"--precision must be auto, fp32 or bf16, got {self.precision!r}")
        for name in "sampling_topk", "sampling_topp", "temperature", "seed":
            if (value := getattr(self, name)) is not None and not self.sampling:
                raise UserError(f"{format_flag_name(name)} {value} requires --sampling")
        if self.sampling_topk and self.sampling_topp:
            raise UserError(
                f"--sampling-topk {self.sampling_topk} cannot be combined with "
                f"--sampling-topp {self.sampling_topp}"
            )
        if self.seed is not None and self.seed not in _SEED_RANGE:
            raise UserError(f"--seed must be {_SEED_RANGE}, got {self.seed!r}")
        if self.nbest > self.beam and not self.sampling:
            raise UserError(f"--nbest must be at most --beam {self.beam}, got {self.nbest}")

    @property
    def beam_size(self) -> int:
        """The width of the search. Sampling extends one hypothesis at a time."""
        return 1 if self.sampling else self.beam

    def list_nat_options(self) -> list[str]:
        """Return the names of the options that are set and need a non-autoregressive model."""
        names = "teacher_path", "candidates", "collapse_repeats"
        return [name for name in names if getattr(self, name)]


def list_input_paths(
    data: str | Path, paths: CheckpointPaths | None, options: EngineKeywords
) -> list[str | Path | None]:
    """Return the paths that an engine with these arguments reads, for `check_output_path`."""
    checkpoints = split_checkpoint_paths(paths or [Path(data) / DEFAULT_CHECKPOINT_FILE])
    files = options.get("teacher_path"), options.get("subword_model"), options.get("shortlist")
    return [data, *checkpoints, *files]
