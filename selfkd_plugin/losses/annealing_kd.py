"""The first phase of annealing distillation (Jafari et al. 2021). The second has no teacher."""

from torch import Tensor

from .soft_targets import KDBatch

NUM_ANNEALING_STAGES = 10


def annealing_kd_loss(batch: KDBatch, progress: float) -> Tensor:
    """The vocabulary mean of (logit - j / 10 * teacher logit)^2 in stage j = 10 `progress` + 1."""
    teacher_scale = progress + 1 / NUM_ANNEALING_STAGES
    return batch.compute_loss(
        lambda chunk: chunk.logits.sub(chunk.teacher_logits, alpha=teacher_scale).square().mean(-1)
    )
