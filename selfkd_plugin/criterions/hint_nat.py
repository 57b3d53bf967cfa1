"""`hint_nat_loss`: the translation and length losses of a `hint_nat` student."""

import torch
import torch.nn.functional as F
from fairseq.criterions import register_criterion
from fairseq.criterions.label_smoothed_cross_entropy import LabelSmoothedCrossEntropyCriterionConfig
from torch import Tensor

from ..losses.soft_targets import LazyLogits
from ..models.nat import HintNAT, NATEncoderOutput
from ..modules.layout import PackedLayout
from .nat import NATCriterion, StudentBatch, StudentOutput
from .step_context import StepContext


@register_criterion("hint_nat_loss", dataclass=LabelSmoothedCrossEntropyCriterionConfig)
class HintNATLoss(NATCriterion):
    criterion_name = "hint_nat_loss"

    def run_student(
        self, model: HintNAT, batch: StudentBatch, context: StepContext
    ) -> StudentOutput:
        config, pad = context.hint_config, self.padding_idx
        source, target, layout, alignment_layers = batch

        # The positions that glancing reveals are excluded from the translation and hint losses.
        glancing_mask, revealed_tokens, hint_mask = None, None, layout.left_aligned_mask
        if config.glancing_ratio:
            glancing_mask = sample_glancing_mask(
                model, source, layout, target, config.glancing_ratio
            )
            revealed_tokens = target.masked_fill(~glancing_mask, pad)
            hint_mask = hint_mask & ~layout.to_left_aligned(glancing_mask[:, None])[..., 0]
        student_output = model.decoder.decode(source, layout, alignment_layers, revealed_tokens)

        features = student_output.features
        loss_mask = None if glancing_mask is None else ~glancing_mask
        # On other devices, boolean indexing would synchronise with the host.
        if loss_mask is not None and target.device.type == "cpu":
            features, target, loss_mask = features[loss_mask], target[loss_mask], None
        logits = LazyLogits(features, model.decoder.output_projection.weight)
        loss_output = self.compute_translation_loss(logits, target, context, loss_mask)
        statistics = {}
        if model.length_predictor is not None:
            statistics["length_loss"] = _compute_length_loss(model, source, layout)
        return StudentOutput(loss_output, student_output, layout, hint_mask, statistics=statistics)


def _compute_length_loss(model: HintNAT, source: NATEncoderOutput, layout: PackedLayout) -> Tensor:
    """Return the length predictor's cross-entropy, weighted by each target's length."""
    length_logits = model.compute_length_logits(source)
    length_target = model.get_length_target(source, layout)
    per_sentence_loss = F.cross_entropy(length_logits, length_target, reduction="none")
    return (per_sentence_loss * layout.lengths).sum()


def sample_glancing_mask(
    model: HintNAT, source: NATEncoderOutput, layout: PackedLayout, target: Tensor, ratio: float
) -> Tensor:
    """Return a (num_tokens,) mask of the target tokens to reveal to the decoder.

    Each sentence gets floor(`ratio` * errors of a first decoder pass) uniformly sampled positions.
    """
    with torch.no_grad():
        first_pass = model.decoder.decode(source, layout)
        predictions = model.decoder.get_lazy_logits(first_pass).argmax_tokens()
    torch.clear_autocast_cache()  # the weights cached under no_grad would receive no gradient
    num_errors = layout.sum_per_sentence(predictions != target)[:, None]
    sort_keys = torch.rand(layout.non_pad_mask.shape, device=target.device)
    ranks = sort_keys.masked_fill(~layout.non_pad_mask, 2).argsort(1).argsort(1)  # padding last
    return layout.pack(ranks < (num_errors * ratio).long())
