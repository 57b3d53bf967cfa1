"""Top-1 information enhanced distillation (Zhang et al. 2023)."""

import torch
from torch import Tensor

from ..ops.topk import topk_rows
from .logits_chunk import LogitsChunk
from .soft_targets import KDBatch

NUM_PASSES = 3
TOP_K = 5


def hierarchical_ranking_loss(chunk: LogitsChunk, student_top_k: Tensor) -> Tensor:
    """H = sum_{u in T} [p_u - p_t1]+ + sum_{u in T, v in S} 1[q_u > q_v] [p_v - p_u]+

    T is the teacher's TOP_K tokens, t1 its argmax, and S is `student_top_k`, (num_tokens, TOP_K).
    """
    teacher_logits_t, teacher_top_k = topk_rows(chunk.teacher_logits, TOP_K)
    indices = torch.cat([teacher_top_k, student_top_k], 1)
    p_t, p_s = chunk.gather_log_probs(indices).exp().chunk(2, 1)  # each (num_tokens, TOP_K)
    teacher_logits_s = chunk.teacher_logits.gather(1, student_top_k)
    # (num_tokens, u, v)
    teacher_prefers_u = teacher_logits_t[:, :, None] > teacher_logits_s[:, None]
    violations = (p_s[:, None] - p_t[:, :, None]).relu() * teacher_prefers_u
    return (p_t - p_t[:, :1]).relu().sum(1) + violations.sum((1, 2))


def tie_kd_loss(batch: KDBatch, progress: float) -> Tensor:
    """0.5 CE + 0.5 times the mean of KL(q, p) + H over NUM_PASSES forward passes.

    After the first pass, the input of both decoders is the student's argmax of the previous pass.
    """
    predictions = torch.empty_like(batch.target)

    def compute_kd_term(chunk: LogitsChunk) -> Tensor:
        _, student_top_k = topk_rows(chunk.logits.detach(), TOP_K)
        predictions[chunk.token_slice] = student_top_k[:, 0]
        loss = chunk.kl_divergence + hierarchical_ranking_loss(chunk, student_top_k)
        return loss / (2 * NUM_PASSES)

    total = batch.compute_loss(lambda chunk: chunk.cross_entropy / 2 + compute_kd_term(chunk))
    for _ in range(NUM_PASSES - 1):
        total = total + batch.compute_loss(compute_kd_term, predictions)
    return total
