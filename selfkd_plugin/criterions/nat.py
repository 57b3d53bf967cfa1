"""The base of the non-autoregressive criterions: hints, self-distillation and logging."""

from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from functools import partial
from typing import NamedTuple, Protocol, runtime_checkable

import torch
from fairseq.logging import metrics
from fairseq.models import BaseFairseqModel
from fairseq.tasks import FairseqTask
from torch import Tensor

from ..data.collation import Sample
from ..errors import UserError
from ..flags import ConfigGroup
from ..losses.cross_entropy import CrossEntropyOutput
from ..losses.hints import alignment_hint_loss, hidden_hint_loss, regression_hint_loss
from ..losses.self_distillation import STATISTIC_NAMES, SelfDistillation
from ..models.decoder import DecoderOutput
from ..models.nat import NATEncoderOutput, NATModel
from ..models.student import match_layers
from ..modules.layout import PackedLayout
from .base import CriterionOutput, FusedCriterion, LoggingOutput, sum_logging_outputs
from .self_distillation import log_self_kd_statistics
from .step_context import HintLossConfig, StepContext

AUXILIARY_LOSS_NAMES = "hint_hidden", "hint_alignment", "hint_regression", "length_loss"
LENGTH_LOSS_WEIGHT = 0.1  # per target token


@runtime_checkable
class HintTask(Protocol):
    """A task that passes a HintLossConfig to the criterion in each StepContext."""

    def build_hint_config(self, update_num: int) -> HintLossConfig: ...


class StudentBatch(NamedTuple):
    source: NATEncoderOutput
    target: Tensor  # (num_tokens,)
    target_layout: PackedLayout
    attention_layers: Container[int]  # the decoder layers whose cross-attention gets a hint


class StudentOutput(NamedTuple):
    loss_output: CrossEntropyOutput
    decoder_output: DecoderOutput
    decoder_layout: PackedLayout
    hint_mask: Tensor  # (batch, target length), left-aligned: True at the tokens that get hints
    # (batch, target length): each token's decoder position. None if token t is at position t.
    hint_positions: Tensor | None = None
    # Sums over the batch, under the same keys in every step. "length_loss" is added to the loss.
    statistics: Mapping[str, Tensor] = {}


class NATCriterion(FusedCriterion):
    """The logged `loss`, in training and in validation, is the translation loss only."""

    is_non_autoregressive = True
    criterion_name: str

    @classmethod
    def build_criterion(cls, cfg: ConfigGroup, task: FairseqTask) -> "NATCriterion":
        if not isinstance(task, HintTask):
            raise UserError(f"--criterion {cls.criterion_name} needs --task hint_nat_translation")
        if cfg.ignore_prefix_size:
            raise UserError(
                f"--criterion {cls.criterion_name} does not take "
                f"--ignore-prefix-size {cfg.ignore_prefix_size}"
            )
        return super().build_criterion(cfg, task)

    def forward(
        self, model: BaseFairseqModel, sample: Sample, reduce: bool = True
    ) -> CriterionOutput:
        context = self.step_context or StepContext()
        return model(objective=partial(self._compute_loss, sample, context))

    def run_student(
        self, model: BaseFairseqModel, batch: StudentBatch, context: StepContext
    ) -> StudentOutput:
        """Run the decoder, with glancing if `context` asks for it, and compute its loss."""
        raise NotImplementedError

    def _compute_loss(
        self, sample: Sample, context: StepContext, model: NATModel
    ) -> CriterionOutput:
        config, src_tokens = context.hint_config, sample["net_input"]["src_tokens"]
        source_mask = src_tokens != model.encoder.padding_idx
        source_layout = PackedLayout(source_mask, **sample.get("source_layout", {}))
        target_mask = sample["target"] != self.padding_idx
        layout = PackedLayout(target_mask, **sample.get("target_layout", {}))
        source = model.encode(src_tokens, source_layout)
        attention_layers = range(1, model.decoder.num_layers + 1) if config.alignment_weight else ()
        batch = StudentBatch(source, layout.pack(sample["target"]), layout, attention_layers)
        student = self.run_student(model, batch, context)
        loss, sample_size, logging_output = self.build_logging_output(sample, student.loss_output)

        losses = {**dict.fromkeys(AUXILIARY_LOSS_NAMES, loss.new_zeros(())), **student.statistics}
        if (teacher := config.teacher) is not None:
            teacher_layers = match_layers(model.decoder.num_layers, teacher.decoder.num_layers)
            with torch.no_grad():
                teacher_output = teacher.decoder.decode(
                    sample["net_input"]["prev_output_tokens"],
                    layout,
                    teacher.encoder.encode(src_tokens, source_layout)[0],
                    [teacher_layers[number] for number in attention_layers],
                )
            losses |= _compute_hint_losses(student, teacher_output, teacher_layers, layout, config)
        hint_weights = config.hidden_weight, config.alignment_weight, config.regression_weight
        weights = zip(AUXILIARY_LOSS_NAMES, (*hint_weights, LENGTH_LOSS_WEIGHT), strict=True)
        loss = loss + sum(weight * losses[name] for name, weight in weights)
        logging_output.update({name: value.detach() for name, value in losses.items()})

        # The backward pass writes to these views. They are always logged, on every rank.
        kd_statistics = torch.zeros(len(STATISTIC_NAMES), device=loss.device)
        for name, value in zip(STATISTIC_NAMES, kd_statistics, strict=True):
            logging_output[f"kd_{name}"] = value
        if context.self_kd_config:
            loss = SelfDistillation(context.self_kd_config, kd_statistics).attach(
                loss, source.layer_outputs, student.decoder_output.layer_outputs
            )
        return loss, sample_size, logging_output

    @classmethod
    def reduce_metrics(cls, logging_outputs: Sequence[LoggingOutput]) -> None:
        totals = sum_logging_outputs(logging_outputs)
        super().reduce_metrics([totals])
        num_tokens = totals["ntokens"]
        for priority, name in enumerate(AUXILIARY_LOSS_NAMES, 20):
            if totals[name]:
                metrics.log_scalar(name, totals[name] / num_tokens, num_tokens, priority, round=4)
        if "unaligned_pairs" in totals:
            metrics.log_scalar_sum("unaligned_pairs", int(totals["unaligned_pairs"]), 25)
        log_self_kd_statistics(totals)


def _compute_hint_losses(
    student: StudentOutput,
    teacher: DecoderOutput,
    teacher_layers: Mapping[int, int],
    target_layout: PackedLayout,
    config: HintLossConfig,
) -> dict[str, Tensor]:
    """Return each enabled hint loss, averaged over the layers that LayerDrop did not skip."""
    output, mask, positions = student.decoder_output, student.hint_mask, student.hint_positions

    def select_positions(x: Tensor) -> Tensor:
        """(batch, ..., positions, dim) -> (batch, ..., target length, dim)"""
        if positions is None:
            return x
        index = positions.view(len(x), *[1] * (x.dim() - 3), -1, 1)
        return x.gather(-2, index.expand(*x.shape[:-2], -1, x.size(-1)))

    layer_losses: dict[str, list[Tensor]] = defaultdict(list)
    for number, hidden_states in output.layer_outputs.layers.items():
        teacher_number = teacher_layers[number]
        if config.hidden_weight or config.regression_weight:
            states = (
                select_positions(student.decoder_layout.to_left_aligned(hidden_states)),
                target_layout.to_left_aligned(teacher.layer_outputs.layers[teacher_number]),
            )
        if config.hidden_weight:
            thresholds = config.student_threshold, config.teacher_threshold
            layer_losses["hint_hidden"].append(hidden_hint_loss(*states, mask, *thresholds))
        if config.alignment_weight:
            scores = (
                select_positions(output.attention_scores[number]),
                teacher.attention_scores[teacher_number],
            )
            layer_losses["hint_alignment"].append(alignment_hint_loss(*scores, mask))
        if config.regression_weight:
            layer_losses["hint_regression"].append(regression_hint_loss(*states, mask))
    return {name: torch.stack(values).mean() for name, values in layer_losses.items()}
