"""The cases of the device check, and their results."""

from dataclasses import dataclass, field
from typing import Literal

CheckKind = Literal["training", "beam search", "non-autoregressive decoding"]
Status = Literal["pass", "mismatch", "crash", "timeout", "out of memory"]
# Values of `fairseq-train` flags, by their names in the parsed arguments.
FlagValues = dict[str, bool | int | float | str]


@dataclass(frozen=True)
class CheckCase:
    job: CheckKind
    device: str  # "cpu", or "cuda:INDEX"
    precision: str  # "fp32", "bf16", "fp16" (fairseq's --fp16) or "amp" (its --amp)
    gpu_path: str = "eager"
    options: FlagValues = field(default_factory=dict)
    teacher_options: list[FlagValues] = field(default_factory=list)  # of each teacher's model
    max_tokens: int = 4096  # of the batches that are timed
    time_upstream: bool = False  # whether stock fairseq is timed too

    @property
    def name(self) -> str:
        if self.job != "training":
            return f"{self.job}, {self.precision}"
        suffix = ", attention dropout" if self.options.get("attention_dropout") else ""
        return f"training, {self.gpu_path}, {self.precision}{suffix}"


@dataclass(frozen=True)
class CaseResult:
    status: Status
    detail: str  # one line: the largest error, or the cause of the failure
    seconds: float | None = None  # for one batch
    stock_seconds: float | None = None
    log_tail: str = ""  # the end of the child process's output, after a crash or a timeout

    @property
    def speedup(self) -> float | None:
        return self.stock_seconds / self.seconds if self.stock_seconds and self.seconds else None


class MismatchError(Exception):
    """The device computed a wrong value."""
