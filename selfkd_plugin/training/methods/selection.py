"""The registry of training methods, and the checks of their combinations."""

from dataclasses import dataclass

from ...errors import UserError, format_flag_name
from ...flags import ConfigGroup
from .aio_kd import AIOKDConfig, AIOKDMethod
from .base import TrainingMethod
from .bert_kd import BertKDConfig, BertKDMethod
from .seer_forcing import SeerForcingConfig, SeerForcingMethod

TRAINING_METHODS: tuple[type[TrainingMethod], ...] = (AIOKDMethod, SeerForcingMethod, BertKDMethod)


@dataclass
class TrainingMethodConfig(AIOKDConfig, SeerForcingConfig, BertKDConfig):
    """The flags of all TRAINING_METHODS."""


def select_training_method(cfg: ConfigGroup) -> type[TrainingMethod] | None:
    """Return the method that the task's flags enable. Raises UserError if they conflict."""
    methods = [method for method in TRAINING_METHODS if method.is_enabled(cfg)]
    if not methods:
        return None
    method, *others = methods
    for name in (*(other.name for other in others), "kd_method", *method.incompatible_fields):
        if getattr(cfg, name):
            raise UserError(
                f"{format_flag_name(method.name)} cannot be combined with {format_flag_name(name)}"
            )
    return method
