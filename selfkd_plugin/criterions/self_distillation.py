"""`selfkd_cross_entropy`: label-smoothed cross-entropy plus self-distillation gradients."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Protocol, runtime_checkable

import torch
from fairseq.criterions import register_criterion
from fairseq.criterions.label_smoothed_cross_entropy import LabelSmoothedCrossEntropyCriterionConfig
from fairseq.logging import metrics
from fairseq.models import BaseFairseqModel
from fairseq.models.transformer import TransformerModelBase
from fairseq.tasks import FairseqTask
from torch import Tensor

from ..data.collation import Sample
from ..errors import UserError
from ..flags import ConfigGroup
from ..losses.cross_entropy import CrossEntropyOutput
from ..losses.self_distillation import STATISTIC_NAMES, SelfDistillation, SelfKDSettings
from ..models.layer_outputs import capture_layer_outputs
from ..models.transformer import SelfKDTransformer
from ..modules.layout import PackedLayout
from ..modules.varlen import ModelInputs
from .base import CriterionOutput, FusedCriterion, LoggingOutput, sum_logging_outputs
from .output_objective import AUXILIARY_NLL_KEY, ForwardPass
from .step_context import StepContext


@runtime_checkable
class SelfDistillationTask(Protocol):
    """A task that passes `self_kd_settings` to the criterion in each StepContext."""

    self_kd_settings: SelfKDSettings | None


@register_criterion("selfkd_cross_entropy", dataclass=LabelSmoothedCrossEntropyCriterionConfig)
class SelfKDCrossEntropy(FusedCriterion):
    """The logged `loss` is the translation loss. Self-distillation changes only the gradients."""

    @classmethod
    def build_criterion(cls, cfg: ConfigGroup, task: FairseqTask) -> "SelfKDCrossEntropy":
        if not isinstance(task, SelfDistillationTask):
            raise UserError(
                f"--criterion selfkd_cross_entropy cannot distil under {type(task).__name__}: "
                "use --task selfkd_translation, or add SelfDistillationMixin to your own task"
            )
        return super().build_criterion(cfg, task)

    def forward(
        self, model: BaseFairseqModel, sample: Sample, reduce: bool = True
    ) -> CriterionOutput:
        context = StepContext()
        if model.training and torch.is_grad_enabled():
            if self.step_context is None or not reduce:
                raise UserError(
                    "selfkd_cross_entropy would train without distillation: the task's train_step "
                    "must go through SelfDistillationMixin.train_step, with reduce=True"
                )
            context = self.step_context
        statistics = torch.zeros(len(STATISTIC_NAMES), device=next(model.parameters()).device)
        # `model` may be a DDP wrapper, which forwards attribute lookups but fails isinstance.
        if reduce and getattr(model, "supports_objective", False):
            use_graph = context.graph_runner and "static_batch" in sample
            objective = self._forward_cuda_graph if use_graph else self._forward_eager
            output = model(objective=partial(objective, sample, context, statistics))
        elif context.self_kd_config:
            distillation = SelfDistillation(context.self_kd_config, statistics)
            output = self._forward_with_hooks(model, sample, distillation)
        else:
            output = super().forward(model, sample, reduce)
        loss, sample_size, logging_output = output
        # The backward pass writes to these views. They are always present, so that all ranks log
        # the same keys.
        for name, value in zip(STATISTIC_NAMES, statistics, strict=True):
            logging_output[f"kd_{name}"] = value
        return loss, sample_size, logging_output

    def _forward_eager(
        self, sample: Sample, context: StepContext, statistics: Tensor, model: SelfKDTransformer
    ) -> CriterionOutput:
        src_tokens = sample["net_input"]["src_tokens"]
        prev_output_tokens = sample["net_input"]["prev_output_tokens"]
        inputs = ModelInputs(
            src_tokens,
            prev_output_tokens,
            sample["target"],
            PackedLayout(
                src_tokens != model.encoder.padding_idx, **sample.get("source_layout", {})
            ),
            PackedLayout(prev_output_tokens != self.padding_idx, **sample.get("target_layout", {})),
        )
        objective_logs: dict[str, Tensor] = {}
        loss_output = self._compute_loss(model, inputs, context, statistics, sample, objective_logs)
        loss, sample_size, logging_output = self.build_logging_output(sample, loss_output)
        return loss, sample_size, {**logging_output, **objective_logs}

    def _forward_cuda_graph(
        self, sample: Sample, context: StepContext, statistics: Tensor, model: SelfKDTransformer
    ) -> CriterionOutput:
        def run_objective(inputs: ModelInputs, loss_scale: Tensor) -> tuple[Tensor, list[Tensor]]:
            graph_statistics = torch.zeros_like(statistics)
            graph_context = context._replace(loss_scale=loss_scale)
            loss, *logged = self._compute_loss(
                model, inputs, graph_context, graph_statistics, {}, {}
            )
            return loss, [*logged, graph_statistics]

        assert context.graph_runner is not None
        graph_key = context._replace(loss_scale=1.0)  # the loss scale is an input of the graph
        loss, logged = context.graph_runner(
            run_objective, graph_key, *sample["static_batch"], float(context.loss_scale)
        )
        statistics += logged[-len(statistics) :]
        loss_output = CrossEntropyOutput(loss, *logged[: -len(statistics)])
        return self.build_logging_output(sample, loss_output)

    def _compute_loss(
        self,
        model: SelfKDTransformer,
        inputs: ModelInputs,
        context: StepContext,
        statistics: Tensor,
        sample: Sample,
        objective_logs: dict[str, Tensor],
    ) -> CrossEntropyOutput:
        """Run the model, compute the output loss, and attach self-distillation to it."""
        model_output = model.forward_packed(inputs)
        if context.kd_objective:
            forward_pass = ForwardPass(
                model,
                inputs,
                model_output,
                sample,
                self.eps,
                context.loss_scale,
                self.report_accuracy,
                context.rdrop_weight,
                objective_logs,
            )
            loss_output = context.kd_objective.compute_loss(forward_pass)
        else:
            target = inputs.target_layout.pack(inputs.target)
            loss_output = self.compute_translation_loss(
                model_output.logits, target, context, self._get_valid_token_mask(inputs)
            )
        if not context.self_kd_config:
            return loss_output
        loss = SelfDistillation(context.self_kd_config, statistics).attach(
            loss_output.loss, model_output.encoder_layer_outputs, model_output.decoder_layer_outputs
        )
        return loss_output._replace(loss=loss)

    def _get_valid_token_mask(self, inputs: ModelInputs) -> Tensor | None:
        """Return a (num_tokens,) mask of the target tokens in the loss, or None for all tokens."""
        layout, target = inputs.target_layout, inputs.target
        if not self.ignore_prefix_size:
            return layout.valid_token_mask
        columns = torch.arange(layout.seq_len, device=target.device).expand_as(target)
        return layout.pack(columns) >= self.ignore_prefix_size

    def _forward_with_hooks(
        self, model: TransformerModelBase, sample: Sample, distillation: SelfDistillation
    ) -> CriterionOutput:
        """Distil a fairseq Transformer, whose layer outputs are captured by forward hooks."""
        with (
            capture_layer_outputs(model.encoder) as encoder_recorder,
            capture_layer_outputs(model.decoder) as decoder_recorder,
        ):
            loss, sample_size, logging_output = super().forward(model, sample)
        net_input = sample["net_input"]
        loss = distillation.attach(
            loss,
            encoder_recorder.get_layer_outputs(
                net_input["src_tokens"] != model.encoder.padding_idx
            ),
            decoder_recorder.get_layer_outputs(net_input["prev_output_tokens"] != self.padding_idx),
        )
        return loss, sample_size, logging_output

    @classmethod
    def reduce_metrics(cls, logging_outputs: Sequence[LoggingOutput]) -> None:
        totals = sum_logging_outputs(logging_outputs)
        super().reduce_metrics([totals])
        log_self_kd_statistics(totals)
        if AUXILIARY_NLL_KEY in totals:
            nll = totals[AUXILIARY_NLL_KEY] / totals["ntokens"] / math.log(2)
            metrics.log_scalar(AUXILIARY_NLL_KEY, nll, totals["ntokens"], priority=19, round=3)


def log_self_kd_statistics(totals: Mapping[str, float]) -> None:
    """Log the means of STATISTIC_NAMES, unless the update had no self-distillation."""
    count, pearson, rank, weight, kd_grad, mt_grad = (
        totals[f"kd_{name}"] for name in STATISTIC_NAMES
    )
    if count > 0:
        metrics.log_scalar("kd_pearson", pearson / count, count, priority=20, round=4)
        metrics.log_scalar("kd_rank", rank / count, count, priority=21, round=4)
        metrics.log_scalar("kd_weight", weight / count, count, priority=22, round=4)
        metrics.log_scalar("kd_grad", kd_grad / count, count, priority=23, round=5)
        metrics.log_scalar("mt_grad", mt_grad / count, count, priority=24, round=5)
