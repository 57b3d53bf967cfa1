"""The base of the plugin's criterions: the fused translation loss and the step context."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from numbers import Real

import torch
from fairseq.criterions.label_smoothed_cross_entropy import LabelSmoothedCrossEntropyCriterion
from torch import Tensor

from ..data.collation import Sample
from ..losses.cross_entropy import CrossEntropyOutput, fused_linear_cross_entropy
from ..losses.soft_targets import LazyLogits
from .step_context import StepContext

LoggingOutput = dict[str, Tensor | float]
CriterionOutput = tuple[Tensor, int, LoggingOutput]  # loss, sample size, logging output


def sum_logging_outputs(logging_outputs: Sequence[LoggingOutput]) -> dict[str, float]:
    """Sum each key over the batches, with one transfer from the device.

    fairseq's meters would launch kernels and synchronise for every tensor that they receive.
    """
    totals: dict[str, float] = defaultdict(int)
    keys, tensors = [], []
    for logging_output in logging_outputs:
        for key, value in logging_output.items():
            if isinstance(value, Tensor) and value.dim() == 0:
                keys.append(key)
                tensors.append(value.detach().to(torch.float32))
            elif isinstance(value, Real):
                totals[key] += float(value)
    for key, value in zip(keys, torch.stack(tensors).tolist() if tensors else (), strict=True):
        totals[key] += value
    return totals


class FusedCriterion(LabelSmoothedCrossEntropyCriterion):
    """Label-smoothed cross-entropy, fused with the output projection."""

    is_non_autoregressive = False  # True for the criterions of --task hint_nat_translation
    final_glancing_ratio = 0.3  # under that task, the ratio at the last update
    step_context: StepContext | None = None  # None outside the task's train_step

    @contextmanager
    def use_step_context(self, context: StepContext) -> Iterator[None]:
        """Make `context` available to `forward`, whose signature fairseq's train_step fixes."""
        self.step_context = context
        try:
            yield
        finally:
            self.step_context = None

    def compute_translation_loss(
        self,
        logits: LazyLogits,
        target: Tensor,
        context: StepContext,
        valid_token_mask: Tensor | None,
    ) -> CrossEntropyOutput:
        """`target` and `valid_token_mask` have shape (num_tokens,)."""
        return fused_linear_cross_entropy(
            logits.features,
            logits.weight,
            target,
            self.eps,
            valid_token_mask=valid_token_mask,
            rdrop_weight=context.rdrop_weight,
            loss_scale=context.loss_scale,
            count_correct=self.report_accuracy,
        )

    def build_logging_output(
        self, sample: Sample, loss_output: CrossEntropyOutput
    ) -> CriterionOutput:
        """Return `loss_output` in the format of LabelSmoothedCrossEntropyCriterion.forward."""
        num_sentences = sample.get("nsentences") or len(sample["target"])
        sample_size = num_sentences if self.sentence_avg else sample["ntokens"]
        logging_output: LoggingOutput = {
            "loss": loss_output.smoothed_loss,
            "nll_loss": loss_output.nll_loss,
            "ntokens": sample["ntokens"],
            "nsentences": num_sentences,
            "sample_size": sample_size,
        }
        if self.report_accuracy:
            logging_output["n_correct"] = loss_output.num_correct.long()
            logging_output["total"] = loss_output.num_tokens.long()
        return loss_output.loss, sample_size, logging_output
