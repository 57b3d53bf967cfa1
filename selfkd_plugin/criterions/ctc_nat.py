"""`ctc_nat_loss`: the CTC loss with label smoothing and glancing (Qian et al. 2021)."""

from fairseq.criterions import register_criterion
from fairseq.criterions.label_smoothed_cross_entropy import LabelSmoothedCrossEntropyCriterionConfig
from torch import Tensor

from ..losses.ctc import (
    compute_ctc_posteriors,
    find_best_ctc_alignment,
    get_ctc_alignable_mask,
    get_state_columns,
    get_token_positions,
)
from ..losses.lattice import compute_column_logits
from ..models.ctc_nat import CTCNAT
from ..models.decoder import DecoderOutput
from ..ops.fused_linear_loss import LossScale
from .lattice import Glance, Lattice, LatticeCriterion, LatticeLoss


@register_criterion("ctc_nat_loss", dataclass=LabelSmoothedCrossEntropyCriterionConfig)
class CTCNATLoss(LatticeCriterion):
    """(1 - eps) * -log P + eps * the sum over positions of the vocabulary's mean -log p."""

    criterion_name = "ctc_nat_loss"

    def get_alignable_mask(self, lattice: Lattice) -> Tensor:
        return get_ctc_alignable_mask(*_get_ctc_arguments(lattice))

    def sample_glance(
        self, model: CTCNAT, output: DecoderOutput, lattice: Lattice, ratio: float, noise: Tensor
    ) -> Glance:
        """Reveal each position with probability `ratio` * its sentence's error rate."""
        target, lengths, target_lengths = _get_ctc_arguments(lattice)
        logits = model.decoder.get_lazy_logits(output)
        scores, is_argmax = lattice.gather_scores(logits, normalize=False)
        states = find_best_ctc_alignment(scores, target, lengths, target_lengths)
        is_correct = is_argmax.gather(2, get_state_columns(states)[..., None])[..., 0]
        num_errors = (~is_correct & lattice.layout.left_aligned_mask).sum(1)
        probabilities = ratio * num_errors / lengths * self.get_alignable_mask(lattice)
        # A blank reveals the next token, and after the last one EOS.
        tokens = target.gather(1, (states // 2).minimum(target_lengths[:, None] - 1))
        revealed_tokens = tokens.masked_fill(noise >= probabilities[:, None], self.padding_idx)
        return Glance(revealed_tokens, get_token_positions(states, target.size(1)))

    def compute_lattice_loss(
        self,
        model: CTCNAT,
        output: DecoderOutput,
        lattice: Lattice,
        glance: Glance | None,
        loss_scale: LossScale,
        need_positions: bool,
    ) -> LatticeLoss:
        logits, arguments = model.decoder.get_lazy_logits(output), _get_ctc_arguments(lattice)
        features = lattice.layout.to_left_aligned(logits.features.detach())
        scores = compute_column_logits(features, logits.weight, lattice.columns)
        posteriors = compute_ctc_posteriors(scores, *arguments)
        loss, cross_entropy = lattice.compute_emission_loss(
            logits, posteriors.emissions, self.eps, loss_scale
        )
        entropy, positions = posteriors.compute_entropy(scores), None
        if need_positions:
            states = find_best_ctc_alignment(scores, *arguments)
            positions = get_token_positions(states, lattice.columns.size(1) - 1)
        return LatticeLoss(loss - (1 - self.eps) * entropy, cross_entropy - entropy, positions)


def _get_ctc_arguments(lattice: Lattice) -> tuple[Tensor, Tensor, Tensor]:
    """Return `target`, `lengths` and `target_lengths`. The first column is the blank."""
    return lattice.columns[:, 1:], lattice.layout.lengths, lattice.target_lengths
