"""The valid range of each numeric search option, for every command and engine. No torch."""

import math
from dataclasses import dataclass
from numbers import Integral, Real

from ..errors import UserError, format_flag_name

MAX_LENGTH = 10**9


@dataclass(frozen=True)
class Range:
    """A closed interval. NaN is outside every interval."""

    minimum: float
    maximum: float
    is_integer: bool = False

    def __contains__(self, value: object) -> bool:
        if isinstance(value, bool) or not isinstance(value, Integral if self.is_integer else Real):
            return False
        return self.minimum <= value <= self.maximum  # type: ignore[operator]

    def __str__(self) -> str:
        kind = "an integer" if self.is_integer else "a number"
        if self.maximum == math.inf:
            return f"{kind} >= {self.minimum}"
        return f"{kind} from {self.minimum} to {self.maximum}"


_CANDIDATE_RANGE = Range(1, 128, is_integer=True)  # the length predictor has 128 classes

RANGES = {
    "batch_size": Range(1, math.inf, is_integer=True),
    "beam": Range(1, 1000, is_integer=True),
    "nbest": Range(1, 1000, is_integer=True),
    "candidates": _CANDIDATE_RANGE,
    "nat_candidates": _CANDIDATE_RANGE,
    "lenpen": Range(-10, 10),  # length ** lenpen stays finite in fp32 up to 7,000 tokens
    "unkpen": Range(-1000, math.inf),
    "temperature": Range(0.001, 1000),
    "min_len": Range(0, MAX_LENGTH, is_integer=True),
    "max_len_a": Range(0, MAX_LENGTH),
    "max_len_b": Range(0, MAX_LENGTH),
    "prefix_size": Range(0, MAX_LENGTH, is_integer=True),
    "no_repeat_ngram_size": Range(0, MAX_LENGTH, is_integer=True),
    "sampling_topk": Range(1, MAX_LENGTH, is_integer=True),
    "sampling_topp": Range(0.000001, 1),
    "diverse_beam_groups": Range(1, 1000, is_integer=True),
    "diverse_beam_strength": Range(0, 1000),
    "diversity_rate": Range(0, 1000),
    "lm_weight": Range(-100, 100),
}


def check_ranges(**options: object) -> None:
    """Raise UserError for the first option outside its entry in RANGES. None means unset."""
    for name, value in options.items():
        if value is not None and value not in RANGES[name]:
            raise UserError(f"{format_flag_name(name)} must be {RANGES[name]}, got {value!r}")
