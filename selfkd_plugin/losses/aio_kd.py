"""All-in-one knowledge distillation (AIO-KD; Miao et al. 2023)."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .cross_entropy import fused_linear_cross_entropy
from .joint_cross_entropy import JointLossWeights

NUM_STUDENTS = 2  # in each step. The teacher is pass 0, and they are passes 1 and 2


@dataclass(frozen=True)
class AIOKDSettings:
    """The hyperparameters of AIO-KD. The defaults are the authors'."""

    weight: float = 5.5
    mutual_weight: float = 0.5
    detach_ratio: float = 1.1


def build_aio_kd_weights(
    features: Sequence[Tensor],
    weight: Tensor,
    target: Tensor,
    smoothing: float,
    settings: AIOKDSettings,
    rdrop_weight: float,
) -> JointLossWeights:
    """Return the weights of CE_T + sum_k CE_k + weight mean_k KL(p_T, p_k) + mutual_weight ML.

    `features` are those of the teacher, of both students, and with `rdrop_weight` of the teacher's
    second pass. The weights depend on this batch's cross-entropies, which stay on the device.
    """
    with torch.no_grad():
        losses = [
            fused_linear_cross_entropy(x, weight, target, smoothing).loss
            for x in features[: 1 + NUM_STUDENTS]
        ]
    weights = JointLossWeights(len(features), weight)
    for student in 1, 2:
        trains_teacher = losses[student] < settings.detach_ratio * losses[0]
        weights.add_kl_divergence(0, student, settings.weight / NUM_STUDENTS, trains_teacher)
    if settings.mutual_weight:
        is_first_better = losses[1] <= losses[2]
        weights.add_kl_divergence(1, 2, settings.mutual_weight * is_first_better, True)
        weights.add_kl_divergence(2, 1, settings.mutual_weight * ~is_first_better, True)
    if rdrop_weight:
        weights.add_kl_divergence(0, 3, rdrop_weight / 2, True)
        weights.add_kl_divergence(3, 0, rdrop_weight / 2, True)
    return weights
