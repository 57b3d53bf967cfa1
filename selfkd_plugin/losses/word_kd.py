"""Word-level distillation: on all tokens, or on those with the highest loss."""

import torch
from torch import Tensor

from .soft_targets import KDBatch


def word_kd_loss(batch: KDBatch, progress: float) -> Tensor:
    """0.5 CE + 0.5 KL(q, p) (Kim and Rush 2016)."""
    return batch.compute_loss(lambda chunk: (chunk.cross_entropy + chunk.kl_divergence) / 2)


def selective_kd_loss(batch: KDBatch, progress: float) -> Tensor:
    """CE, plus KL(q, p) on the half of the tokens with the highest NLL (Wang et al. 2021)."""
    log_p = batch.student.gather_log_probs(batch.target)
    if (is_valid := batch.valid_token_mask) is None:
        is_valid = torch.ones_like(log_p, dtype=torch.bool)
    is_selected = log_p.masked_fill(~is_valid, torch.inf).argsort().argsort() < is_valid.sum() // 2
    return batch.compute_loss(
        lambda chunk: chunk.cross_entropy + is_selected[chunk.token_slice] * chunk.kl_divergence
    )
