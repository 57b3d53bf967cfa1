"""`dag_nat_loss`: the likelihood of all paths, with glancing (Huang et al. 2022)."""

import torch
import torch.nn.functional as F
from fairseq.criterions import register_criterion
from fairseq.criterions.label_smoothed_cross_entropy import LabelSmoothedCrossEntropyCriterionConfig
from fairseq.tasks import FairseqTask
from torch import Tensor

from ..errors import UserError
from ..flags import ConfigGroup
from ..losses.dag import compute_dag_posteriors, compute_transition_loss, find_best_dag_path
from ..models.dag_nat import DAGNAT
from ..models.decoder import DecoderOutput
from ..ops.fused_linear_loss import LossScale
from .lattice import Glance, Lattice, LatticeCriterion, LatticeLoss
from .nat import NATCriterion


@register_criterion("dag_nat_loss", dataclass=LabelSmoothedCrossEntropyCriterionConfig)
class DAGNATLoss(LatticeCriterion):
    criterion_name = "dag_nat_loss"
    final_glancing_ratio = 0.1

    @classmethod
    def build_criterion(cls, cfg: ConfigGroup, task: FairseqTask) -> NATCriterion:
        if cfg.label_smoothing:
            raise UserError(
                f"--criterion dag_nat_loss needs --label-smoothing 0, got {cfg.label_smoothing}"
            )
        return super().build_criterion(cfg, task)

    def get_alignable_mask(self, lattice: Lattice) -> Tensor:
        num_vertices, path_lengths = _get_lengths(lattice)
        return path_lengths <= num_vertices

    def sample_glance(
        self, model: DAGNAT, output: DecoderOutput, lattice: Lattice, ratio: float, noise: Tensor
    ) -> Glance:
        """Reveal round(`ratio` * errors) uniformly sampled vertices of the best path."""
        logits, lengths = model.decoder.get_lazy_logits(output), _get_lengths(lattice)
        scores, is_argmax = lattice.gather_scores(logits, normalize=True)
        transitions = model.compute_transitions(output, lattice.layout)
        path = find_best_dag_path(scores, transitions, *lengths)
        on_path = torch.arange(path.size(1), device=path.device) < lengths[1][:, None]
        on_path &= self.get_alignable_mask(lattice)[:, None]
        num_errors = (~is_argmax.gather(1, path[:, None])[:, 0] & on_path).sum(1, keepdim=True)
        ranks = noise.gather(1, path).masked_fill(~on_path, 2).argsort(1).argsort(1)
        is_revealed = ranks < (ratio * num_errors).round()
        # The offset from padding is added, since the padding of `path` repeats a vertex.
        offsets = (lattice.columns - self.padding_idx) * is_revealed
        padding = torch.full_like(noise, self.padding_idx, dtype=torch.long)
        return Glance(padding.scatter_add_(1, path, offsets), path[:, 1:])

    def compute_lattice_loss(
        self,
        model: DAGNAT,
        output: DecoderOutput,
        lattice: Lattice,
        glance: Glance | None,
        loss_scale: LossScale,
        need_positions: bool,
    ) -> LatticeLoss:
        logits, lengths = model.decoder.get_lazy_logits(output), _get_lengths(lattice)
        scores, _ = lattice.gather_scores(logits, normalize=True)
        transitions = model.compute_transitions(output, lattice.layout)
        path_scores = scores
        if glance is not None:  # a revealed token must come from its vertex, with probability 1
            path = F.pad(glance.token_positions, (1, 0))[:, None]
            is_revealed = glance.revealed_tokens[:, None].gather(2, path) != self.padding_idx
            forced_scores = torch.full_like(scores, -torch.inf).scatter_(1, path, 0.0)
            path_scores = torch.where(is_revealed, forced_scores, scores)
        posteriors, edge_posteriors = compute_dag_posteriors(path_scores, transitions, *lengths)
        if glance is not None:
            posteriors.emissions.masked_fill_(is_revealed, 0)
        loss, _ = lattice.compute_emission_loss(logits, posteriors.emissions, 0.0, loss_scale)
        loss = loss - posteriors.compute_entropy(scores)
        loss = loss + compute_transition_loss(transitions, edge_posteriors)
        positions = None
        if need_positions:
            positions = find_best_dag_path(scores, transitions, *lengths)[:, 1:]
        return LatticeLoss(loss, loss.detach(), positions)


def _get_lengths(lattice: Lattice) -> tuple[Tensor, Tensor]:
    """Return the numbers of vertices, and of tokens on a path, which include <s>."""
    return lattice.layout.lengths, lattice.target_lengths + 1
