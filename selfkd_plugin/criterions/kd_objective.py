"""The registry of --kd-method losses, and the teacher passes that they need."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..losses.annealing_kd import annealing_kd_loss
from ..losses.cross_entropy import CrossEntropyOutput
from ..losses.soft_targets import KDBatch, LazyLogits
from ..losses.tie_kd import tie_kd_loss
from ..losses.word_kd import selective_kd_loss, word_kd_loss
from ..models.teacher import Teacher
from .output_objective import ForwardPass

KDLossFn = Callable[[KDBatch, float], Tensor]  # (batch, KDObjective.progress) -> loss

# The choices of --kd-method.
KD_LOSSES: dict[str, KDLossFn] = {
    "word": word_kd_loss,
    "selective": selective_kd_loss,
    "annealing": annealing_kd_loss,
    "tie": tie_kd_loss,
}


class KDObjective(NamedTuple):
    """A knowledge distillation loss with its teachers, at one training step."""

    loss_fn: KDLossFn
    teachers: tuple[Teacher, ...]  # several for an ensemble
    progress: float = 0.0  # the completed fraction of --kd-annealing-updates, in steps of 0.1

    def compute_loss(self, forward_pass: ForwardPass) -> CrossEntropyOutput:
        """Run the teachers on the batch, and apply `loss_fn` to their logits and the student's."""
        student, inputs, student_output = forward_pass[:3]
        layout = inputs.target_layout
        with torch.no_grad():
            encoder_outputs = [
                teacher.encoder.encode(inputs.src_tokens, inputs.source_layout)[0]
                for teacher in self.teachers
            ]

        @torch.no_grad()
        def run_teachers(tokens: Tensor) -> list[LazyLogits]:
            return [
                teacher.decoder.forward_teacher_forced(tokens, layout, encoder_output)
                for teacher, encoder_output in zip(self.teachers, encoder_outputs, strict=True)
            ]

        def run_both_decoders(tokens: Tensor) -> tuple[LazyLogits, list[LazyLogits]]:
            student_logits = student.decoder.forward_teacher_forced(
                tokens, layout, student_output.encoder_output
            )
            return student_logits, run_teachers(tokens)

        target = layout.pack(inputs.target)
        batch = KDBatch(
            student_output.logits,
            run_teachers(target),
            run_both_decoders,
            target,
            layout.valid_token_mask,
            forward_pass.label_smoothing,
            forward_pass.loss_scale,
            forward_pass.count_correct,
        )
        loss = self.loss_fn(batch, self.progress)
        return CrossEntropyOutput(loss, *batch.logging_sums)
