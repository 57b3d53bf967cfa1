"""Self-distillation as backward hooks that modify the gradient of each layer's output."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

from ..ops.compilation import maybe_compile
from ..ops.dtypes import upcast_to_fp32
from .similarity import accumulate_rank_loss_grad, compute_pearson_and_grad

# Sums over student layers and tokens, logged with the prefix `kd_`. `pairs` counts the terms.
# `applied` and `main` are the norms of the weighted distillation and the translation gradient.
STATISTIC_NAMES = ("pairs", "pearson", "rank", "weight", "applied", "main")


@dataclass(frozen=True)
class SelfKDSettings:
    """The hyperparameters of self-distillation. The defaults are the paper's."""

    alpha: float = 1.0
    beta: float = 1.0
    teacher: str = "next"
    adaptation: bool = True
    rank_reduction: str = "mean"
    # The numbers (1-based) of the student layers. None selects all.
    encoder_layers: Collection[int] | None = None
    decoder_layers: Collection[int] | None = None


@dataclass
class LayerOutputs:
    """The layer outputs of an encoder or a decoder."""

    # By layer number, from 1, each (..., dim). A layer that LayerDrop skipped has no entry.
    layers: dict[int, Tensor]
    # The top layer's output, after the stack's final LayerNorm where it has one.
    final_output: Tensor
    # False at the flattened rows that are padding. None if there is no padding.
    valid_token_mask: Tensor | None = None


def pair_layers(
    outputs: LayerOutputs, layer_numbers: Collection[int] | None, teacher_mode: str
) -> list[tuple[Tensor, Tensor]]:
    """Return (student, teacher) for each of `layer_numbers` below the top layer.

    The teacher is the next student if `teacher_mode` is "next", and else the final output.
    """
    students = [
        outputs.layers[number]
        for number in sorted(outputs.layers)[:-1]
        if layer_numbers is None or number in layer_numbers
    ]
    if teacher_mode == "next":
        return list(pairwise([*students, outputs.final_output]))
    return [(student, outputs.final_output) for student in students]


def compute_gradient_cosine(mt_grad: Tensor, kd_grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return max(0, cos(mt_grad, kd_grad)) and both norms: (..., dim) -> 3 x (..., 1)."""
    mt_norm = torch.linalg.vector_norm(mt_grad, dim=-1, keepdim=True)
    kd_norm = torch.linalg.vector_norm(kd_grad, dim=-1, keepdim=True)
    # The clamp only turns 0 / 0 into 0. A larger epsilon would make the cosine depend on scale.
    norm_product = (mt_norm * kd_norm).clamp_min(torch.finfo(mt_grad.dtype).tiny)
    cosine = (mt_grad * kd_grad).sum(-1, keepdim=True) / norm_product
    return cosine.relu_(), mt_norm, kd_norm


class SelfDistillation:
    """The distillation of one batch. It runs in backward hooks, and builds no autograd graph."""

    def __init__(self, settings: SelfKDSettings, totals: Tensor) -> None:
        """`totals` has one element for each of STATISTIC_NAMES; the backward pass adds to it."""
        self.settings = settings
        self.totals = totals
        self.loss_scale = totals.new_zeros(())

    def attach(self, loss: Tensor, encoder: LayerOutputs, decoder: LayerOutputs) -> Tensor:
        """Return a copy of `loss` whose backward pass also distils both stacks."""
        settings = self.settings
        stacks = (encoder, settings.encoder_layers), (decoder, settings.decoder_layers)
        for outputs, layer_numbers in stacks:
            for student, teacher in pair_layers(outputs, layer_numbers, settings.teacher):
                if student.requires_grad:
                    inputs = student.detach(), teacher.detach(), outputs.valid_token_mask
                    student.register_hook(partial(self._add_kd_gradient, *inputs))
        # The gradient of the loss is fp16's loss scale, or zero for a dummy batch.
        loss.register_hook(self._record_loss_scale)
        return loss.clone()  # fairseq modifies the loss in place

    def _record_loss_scale(self, grad_loss: Tensor) -> None:
        self.loss_scale = grad_loss

    def _add_kd_gradient(
        self, student: Tensor, teacher: Tensor, valid_token_mask: Tensor | None, mt_grad: Tensor
    ) -> Tensor:
        s, t, g = (x.flatten(0, -2) for x in (student, teacher, mt_grad))
        grad, sums = _adapt_gradient(s, t, g, valid_token_mask, self.loss_scale, self.settings)
        self.totals += sums
        return grad.view(mt_grad.shape)


@maybe_compile
def _adapt_gradient(
    student: Tensor,
    teacher: Tensor,
    mt_grad: Tensor,
    valid_token_mask: Tensor | None,
    loss_scale: Tensor,
    settings: SelfKDSettings,
) -> tuple[Tensor, Tensor]:
    """Return mt_grad + alpha [cos(mt_grad, kd_grad)]+ kd_grad, and the sums of STATISTIC_NAMES."""
    dtype = mt_grad.dtype
    student, teacher = upcast_to_fp32(student), upcast_to_fp32(teacher)
    mt_grad = upcast_to_fp32(mt_grad)
    rho, kd_grad = compute_pearson_and_grad(student, teacher)
    rank_scale = 1 / max(student.size(-1) - 1, 1) if settings.rank_reduction == "mean" else 1.0
    rank_loss = torch.zeros_like(rho)
    if settings.beta:
        rank_sum = accumulate_rank_loss_grad(student, teacher, kd_grad, settings.beta * rank_scale)
        rank_loss = rank_sum * rank_scale
    weight, mt_norm, kd_norm = compute_gradient_cosine(mt_grad, kd_grad)
    if not settings.adaptation:
        weight = torch.ones_like(weight)
    unscaled_mt_norm = mt_norm / loss_scale.abs().clamp_min(torch.finfo(torch.float32).tiny)
    applied_norm = settings.alpha * weight * kd_norm
    statistics = torch.ones_like(rho), rho, rank_loss, weight, applied_norm, unscaled_mt_norm
    terms = torch.stack([statistic.view(-1) for statistic in statistics])
    if valid_token_mask is not None:
        terms, weight = terms * valid_token_mask, weight * valid_token_mask[:, None]
    grad = torch.addcmul(mt_grad, kd_grad, weight * (settings.alpha * loss_scale), out=kd_grad)
    return grad.to(dtype), terms.sum(-1)
