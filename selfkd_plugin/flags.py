"""Declaration and validation of the flags in fairseq's dataclass configs."""

import math
from argparse import Namespace
from dataclasses import field
from typing import Any

from omegaconf import DictConfig

from .errors import UserError, format_flag_name

# The flags of one task, model or criterion. fairseq passes a Namespace if it has no dataclass.
ConfigGroup = DictConfig | Namespace


def make_flag_field(help: str, default: object = None) -> Any:
    """Return a dataclass field that fairseq exposes as a command-line flag."""
    return field(default=default, metadata={"help": help})


def check_non_negative(cfg: ConfigGroup, *names: str) -> None:
    """Raise UserError if one of the fields `names` is negative, infinite or NaN."""
    for name in names:
        value = getattr(cfg, name)
        if value is not None and not 0 <= value < math.inf:
            raise UserError(f"{format_flag_name(name)} must be 0 or more, not {value}")
