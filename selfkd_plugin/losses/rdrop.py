"""Dropout consistency (R-Drop; Liang et al. 2021), with its gradient in closed form."""

from torch import Tensor


def compute_logit_difference(logits: Tensor) -> Tensor:
    """Return z1 - z2 for interleaved passes: (2 * num_tokens, vocab) -> (num_tokens, vocab)."""
    return logits[0::2] - logits[1::2]


def compute_symmetric_kl_and_grad(
    p: Tensor, logit_difference: Tensor, weight: float
) -> tuple[Tensor, Tensor]:
    """Return J = KL(p1, p2) + KL(p2, p1), and p plus the gradient of `weight` * J in the logits.

    Rows 2i and 2i + 1 of p are the two passes over token i. Both tensors are overwritten.
    With e = `logit_difference` and m = <p, e>, J = m1 - m2, and dJ/dz1 = p1 (e - m1) + p1 - p2.
    """
    p1, p2 = p[0::2], p[1::2]
    weighted1, weighted2 = p1 * logit_difference, logit_difference.mul_(p2)
    m1, m2 = weighted1.sum(1, keepdim=True), weighted2.sum(1, keepdim=True)
    weighted1.sub_(p2)
    weighted2.add_(p1)
    p1.mul_(1 + weight * (1 - m1)).add_(weighted1, alpha=weight)
    p2.mul_(1 + weight * (1 + m2)).sub_(weighted2, alpha=weight)
    return (m1 - m2)[:, 0], p
