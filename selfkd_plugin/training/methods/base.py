"""The hooks through which the translation task runs a training method."""

from abc import ABC, abstractmethod
from typing import ClassVar

from fairseq.data.iterators import EpochBatchIterator
from fairseq.trainer import Trainer

from ...criterions.output_objective import OutputObjective
from ...data.collation import Sample
from ...errors import UserError, format_flag_name
from ...flags import ConfigGroup, check_non_negative


class TrainingMethod(ABC):
    """It is constructed before the checkpoint is loaded, and before the optimizer exists."""

    name: ClassVar[str]  # of the task's field that enables it
    options: ClassVar[tuple[str, ...]]  # the task's fields NAME_OPTION, each None or a number >= 0
    incompatible_fields: ClassVar[tuple[str, ...]] = ()

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer

    @classmethod
    def is_enabled(cls, cfg: ConfigGroup) -> bool:
        """Raise UserError if an option is set without the method's own flag."""
        if (values := cls.get_option_values(cfg)) and not getattr(cfg, cls.name):
            option, value = next(iter(values.items()))
            option_flag = format_flag_name(f"{cls.name}_{option}")
            raise UserError(f"{option_flag} {value} needs {format_flag_name(cls.name)}")
        return bool(getattr(cfg, cls.name))

    @classmethod
    def get_option_values(cls, cfg: ConfigGroup) -> dict[str, float]:
        """Return the options that the user set."""
        field_names = {option: f"{cls.name}_{option}" for option in cls.options}
        check_non_negative(cfg, *field_names.values())
        values = {option: getattr(cfg, name) for option, name in field_names.items()}
        return {option: value for option, value in values.items() if value is not None}

    @abstractmethod
    def build_objective(self, update_num: int, is_dry_run: bool) -> OutputObjective:
        """Return the loss of update `update_num`, or in a dry run the one with the most memory."""

    def on_train_begin(self, epoch_iterator: EpochBatchIterator) -> None:  # noqa: B027
        """Called once, before the dry run."""

    def on_step_begin(self, update_num: int) -> None:  # noqa: B027
        """Called before each batch of update `update_num`, but not before the dry run."""

    def prepare_sample(self, sample: Sample) -> Sample:
        """Return the training batch `sample`, on the host, with what the objective reads."""
        return sample
