"""Loading a frozen teacher, and checking its config against the student's."""

import logging
from collections.abc import Iterable, Iterator
from typing import Protocol

import torch
from fairseq.models.transformer import TransformerConfig, TransformerModel
from fairseq.tasks import FairseqTask
from torch import nn

from ..checkpoint.compatibility import get_checkpoint_signature
from ..checkpoint.files import read_checkpoint
from ..errors import UserError, format_flag_name
from .decoder import AutoregressiveDecoder
from .encoder import PackedEncoder
from .loading import load_model
from .transformer import SelfKDTransformer

logger = logging.getLogger(__name__)


class Teacher(Protocol):
    """A frozen autoregressive model, as distillation, hints and rescoring use it."""

    cfg: TransformerConfig
    encoder: PackedEncoder
    decoder: AutoregressiveDecoder

    def parameters(self) -> Iterator[nn.Parameter]: ...

    def get_submodule(self, target: str) -> nn.Module: ...

    def max_positions(self) -> tuple[int, int]: ...

    def to(self, device: torch.device, dtype: torch.dtype) -> "Teacher": ...


def load_teacher(task: FairseqTask, path: str) -> Teacher:
    """Load the autoregressive checkpoint at `path`, which must have the dictionaries of `task`."""
    state = read_checkpoint(path)
    if not get_checkpoint_signature(state, path).dictionaries:
        logger.warning(
            "the teacher %s stores no dictionaries and its data directory no longer has them, "
            "so only their sizes were checked",
            path,
        )
    teacher = load_model(task, path, state)
    if not isinstance(teacher, SelfKDTransformer):
        raise UserError(
            f"the teacher {path} is a {type(teacher).__name__}; it must be a plain transformer "
            "or a selfkd_transformer or selfkd_mhplstm"
        )
    return teacher.requires_grad_(False)


def check_teacher_config(teacher: Teacher, student: TransformerModel, names: Iterable[str]) -> None:
    """Raise UserError if the two configs differ in one of the fields `names`."""
    for name in names:
        teacher_value, student_value = getattr(teacher.cfg, name), getattr(student.cfg, name)
        if teacher_value != student_value:
            raise UserError(
                f"the teacher has {format_flag_name(name)} {teacher_value} and "
                f"the student {student_value}; they must match"
            )
