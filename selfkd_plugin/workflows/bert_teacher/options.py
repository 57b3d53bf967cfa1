"""The options that determine the teacher. No torch."""

import math
from argparse import ArgumentParser
from dataclasses import asdict, dataclass

from ...errors import UserError, format_flag_name


@dataclass(frozen=True)
class TeacherOptions:
    """The flags of the same names."""

    model: str = "google-bert/bert-base-multilingual-cased"
    updates: int | None = None
    lr: float = 5e-5
    max_tokens: int = 6144
    seed: int = 1

    def __post_init__(self) -> None:
        for flag, value in ("--updates", self.updates), ("--max-tokens", self.max_tokens):
            if value is not None and value < 1:
                raise UserError(f"{flag} must be >= 1, got {value}")
        if not 0 < self.lr < math.inf:
            raise UserError(f"--lr must be > 0, got {self.lr}")
        if not 0 <= self.seed < 2**32:
            raise UserError(f"--seed must be from 0 to {2**32 - 1}, got {self.seed}")

    def build_flags(self) -> list[str]:
        items = ((name, value) for name, value in asdict(self).items() if value is not None)
        return [f"{format_flag_name(name)}={value}" for name, value in items]


def add_teacher_arguments(parser: ArgumentParser, prefix: str = "--") -> None:
    """Add a flag for each field of TeacherOptions, with `prefix` in place of its `--`."""
    for name, value_type, metavar, help_text in (
        ("model", str, "NAME", "a cased BERT: its Hugging Face name, or a directory"),
        ("updates", int, "N", "fine-tuning updates (default: 10 epochs, and at most 100000)"),
        ("lr", float, "X", "the peak learning rate"),
        ("max_tokens", int, "N", "source plus target tokens in a batch"),
        ("seed", int, "N", "the seed of the batch order, the masks and dropout"),
    ):
        default = getattr(TeacherOptions, name)
        parser.add_argument(
            prefix + format_flag_name(name).removeprefix("--"),
            dest=name,
            type=value_type,
            default=default,
            metavar=metavar,
            help=help_text if default is None else f"{help_text} (default: {default})",
        )
