"""The base of the criterions that sum over alignments of the target to the decoder's positions."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from fairseq.models import BaseFairseqModel
from fairseq.tasks import FairseqTask
from torch import Tensor

from ..errors import UserError
from ..flags import ConfigGroup
from ..losses.cross_entropy import CrossEntropyOutput
from ..losses.lattice import fused_linear_posterior_loss, gather_column_scores
from ..losses.soft_targets import LazyLogits
from ..models.decoder import DecoderOutput
from ..modules.layout import PackedLayout
from ..ops.fused_linear_loss import LossScale
from .nat import NATCriterion, StudentBatch, StudentOutput
from .step_context import StepContext


@dataclass
class Lattice:
    """The decoder's positions against the target's tokens. Padded tensors are left-aligned."""

    layout: PackedLayout  # of the decoder's positions
    columns: Tensor  # (batch, 1 + target length): <s>, and then the target with its EOS
    target_lengths: Tensor  # (batch,), without <s>

    @cached_property
    def packed_columns(self) -> Tensor:
        """(num_positions, columns): the columns of each position's sentence."""
        return self.columns[self.layout.token_indices // self.layout.seq_len]

    def gather_scores(self, logits: LazyLogits, normalize: bool) -> tuple[Tensor, Tensor]:
        """Return the results of `gather_column_scores`, each (batch, positions, columns)."""
        scores, is_argmax = gather_column_scores(logits, self.packed_columns, normalize)
        return self.layout.to_left_aligned(scores), self.layout.to_left_aligned(is_argmax)

    def compute_emission_loss(
        self, logits: LazyLogits, posteriors: Tensor, smoothing: float, loss_scale: LossScale
    ) -> tuple[Tensor, Tensor]:
        """Call `fused_linear_posterior_loss` with `posteriors`, (batch, positions, columns)."""
        packed = self.layout.pack_left_aligned(posteriors)
        return fused_linear_posterior_loss(
            logits, self.packed_columns, packed, smoothing, loss_scale
        )


class Glance(NamedTuple):
    """The result of the first decoder pass."""

    revealed_tokens: Tensor  # (batch, positions): the decoder's input, and padding elsewhere
    token_positions: Tensor  # (batch, target length): each token's position in the best alignment


class LatticeLoss(NamedTuple):
    loss: Tensor
    nll_loss: Tensor
    token_positions: Tensor | None  # as in Glance; None unless it was requested


class LatticeCriterion(NATCriterion):
    """A pair with no alignment adds nothing to the loss, and is logged in `unaligned_pairs`."""

    @classmethod
    def build_criterion(cls, cfg: ConfigGroup, task: FairseqTask) -> NATCriterion:
        if cfg.report_accuracy:
            raise UserError(f"--criterion {cls.criterion_name} does not take --report-accuracy")
        return super().build_criterion(cfg, task)

    def get_alignable_mask(self, lattice: Lattice) -> Tensor:
        """Return (batch,): whether the target fits the decoder's positions."""
        raise NotImplementedError

    def sample_glance(
        self,
        model: BaseFairseqModel,
        output: DecoderOutput,
        lattice: Lattice,
        ratio: float,
        noise: Tensor,
    ) -> Glance:
        """Select the tokens to reveal. `noise` is uniform in [0, 1): (batch, positions)."""
        raise NotImplementedError

    def compute_lattice_loss(
        self,
        model: BaseFairseqModel,
        output: DecoderOutput,
        lattice: Lattice,
        glance: Glance | None,
        loss_scale: LossScale,
        need_positions: bool,
    ) -> LatticeLoss:
        raise NotImplementedError

    def run_student(
        self, model: BaseFairseqModel, batch: StudentBatch, context: StepContext
    ) -> StudentOutput:
        config, target_layout = context.hint_config, batch.target_layout
        layout = model.build_decoder_layout(batch.source)
        target = target_layout.to_left_aligned(batch.target[:, None])[..., 0]
        columns = F.pad(target, (1, 0), value=model.decoder.dictionary.bos())
        lattice = Lattice(layout, columns, target_layout.lengths)
        is_alignable = self.get_alignable_mask(lattice)
        hint_mask = target_layout.left_aligned_mask & is_alignable[:, None]

        glance, revealed_tokens = None, None
        if config.glancing_ratio:
            glance = self._run_first_pass(model, batch, lattice, config.glancing_ratio)
            revealed_tokens = layout.pack_left_aligned(glance.revealed_tokens[..., None])[:, 0]
            revealed_at_tokens = glance.revealed_tokens.gather(1, glance.token_positions)
            hint_mask &= revealed_at_tokens == self.padding_idx
        output = model.decode_in_parallel(
            batch.source, layout, batch.attention_layers, revealed_tokens
        )
        need_positions = config.teacher is not None and glance is None
        loss, nll_loss, positions = self.compute_lattice_loss(
            model, output, lattice, glance, context.loss_scale, need_positions
        )
        no_count = loss.new_zeros(())  # --report-accuracy is rejected
        return StudentOutput(
            CrossEntropyOutput(loss, loss.detach(), nll_loss, no_count, no_count),
            output,
            layout,
            hint_mask,
            positions if glance is None else glance.token_positions,
            {"unaligned_pairs": (~is_alignable).sum()},
        )

    @torch.no_grad()
    def _run_first_pass(
        self, model: BaseFairseqModel, batch: StudentBatch, lattice: Lattice, ratio: float
    ) -> Glance:
        """The random state is restored, so that the second pass gets the same dropout masks."""
        device = lattice.columns.device
        noise = torch.rand(lattice.layout.non_pad_mask.shape, device=device)
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            output = model.decode_in_parallel(batch.source, lattice.layout)
        glance = self.sample_glance(model, output, lattice, ratio, noise)
        torch.clear_autocast_cache()  # the weights cached under no_grad would receive no gradient
        return glance
