"""The base of the plugin's translation tasks: batched data loading, and the teacher."""

from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

from fairseq.data import LanguagePairDataset
from fairseq.models import BaseFairseqModel
from fairseq.tasks import FairseqTask
from fairseq.tasks.translation import TranslationTask

from ..data.batched_dataset import maybe_use_batched_dataset
from ..errors import UserError
from ..flags import ConfigGroup
from ..io.paths import split_checkpoint_paths
from ..models.teacher import Teacher, load_teacher
from ..text.manifest import Manifest
from .scoring import ScoringMixin


class BatchedTranslationTask(ScoringMixin, TranslationTask):
    """The task holds the teacher, so that it is never saved, trained or wrapped for DDP."""

    student: BaseFairseqModel = None  # set by on_before_load_checkpoint

    @classmethod
    def setup_task(cls, cfg: ConfigGroup, **kwargs: object) -> FairseqTask:
        manifest = Manifest.read(Path(cfg.data.split(":")[0]))
        if (
            manifest
            and len(manifest.language_pairs) > 1
            and not (cfg.source_lang and cfg.target_lang)
        ):
            raise UserError(
                f"{cfg.data} has several language pairs: select one with -s and -t, "
                "or use --task selfkd_multilingual_translation"
            )
        return super().setup_task(cfg, **kwargs)

    def load_dataset(self, split: str, *args: Any, **kwargs: Any) -> None:
        super().load_dataset(split, *args, **kwargs)
        self.datasets[split] = maybe_use_batched_dataset(self.datasets[split])

    @cached_property
    def teachers(self) -> tuple[Teacher, ...]:
        """The models of --teacher-path, which are loaded on first use."""
        paths = split_checkpoint_paths(self.cfg.teacher_path)
        if not all(paths):
            raise UserError(f"--teacher-path {self.cfg.teacher_path} contains an empty path")
        return tuple(load_teacher(self, path) for path in paths)

    @cached_property
    def teacher(self) -> Teacher:
        """The only teacher. Raises UserError if --teacher-path is an ensemble."""
        if len(self.teachers) > 1:
            raise UserError(
                f"--teacher-path {self.cfg.teacher_path} is an ensemble, which only --kd-method "
                "supports; hints, initialisation and rescoring take one checkpoint"
            )
        return self.teachers[0]

    def get_teachers_on_device(self, student: BaseFairseqModel) -> tuple[Teacher, ...]:
        """Return `teachers`, on the device and in the dtype of `student`."""
        expected = next(student.parameters())
        for teacher in self.teachers:
            actual = next(teacher.parameters())
            if (actual.device, actual.dtype) != (expected.device, expected.dtype):
                teacher.to(expected.device, expected.dtype)
        return self.teachers

    def get_teacher_on_device(self, student: BaseFairseqModel) -> Teacher:
        """Return `teacher`, on the device and in the dtype of `student`."""
        self.get_teachers_on_device(student)
        return self.teacher

    def check_teacher_positions(self, dataset: LanguagePairDataset) -> None:
        """Raise UserError if `dataset` exceeds a teacher's learned positional embeddings."""
        sides = ("encoder", "source", dataset.src_sizes), ("decoder", "target", dataset.tgt_sizes)
        for teacher, (stack, side, sizes) in product(self.teachers, sides):
            teacher_limit = getattr(teacher, stack).max_positions()
            student_limit = getattr(self.student, stack).max_positions()
            has_learned_positions = getattr(teacher.cfg, stack).learned_pos
            if has_learned_positions and teacher_limit < min(student_limit, sizes.max()):
                raise UserError(
                    f"the teacher needs --max-{side}-positions {teacher_limit}, not {student_limit}"
                )
