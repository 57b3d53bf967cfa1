"""The terms of a loss on one chunk of a student's and a teacher's logits."""

from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from ..ops.softmax import compute_softmax_and_log_partition
from .cross_entropy import compute_label_smoothed_loss


@dataclass
class LogitsChunk:
    """A chunk's logits, in at least fp32. p is the student's distribution, q the teacher's.

    Each term is a leaf with a few values for each token. Autograd differentiates a loss in the
    leaves, and `compute_grad` goes on to the logits in closed form, in a few passes over them.
    """

    token_slice: slice
    logits: Tensor  # (num_tokens, vocab_size); a leaf too
    teacher_logits: Tensor
    target: Tensor
    smoothing: float
    _gathered: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # (indices, log p)

    def __post_init__(self) -> None:
        self._values = self.logits.detach()
        self.logits.requires_grad_()
        self._p, self._log_partition = compute_softmax_and_log_partition(self._values, False)
        log_prob_sum = self._values.sum(1) - self._values.size(1) * self._log_partition
        self._log_prob_sum = log_prob_sum.requires_grad_()
        self._q: Tensor | None = None

    def gather_log_probs(self, indices: Tensor) -> Tensor:
        """Return log p at `indices`: (num_tokens, k) -> (num_tokens, k)."""
        log_probs = self._values.gather(1, indices) - self._log_partition[:, None]
        self._gathered.append((indices, log_probs.requires_grad_()))
        return log_probs

    @cached_property
    def nll(self) -> Tensor:
        return -self.gather_log_probs(self.target[:, None])[:, 0]

    @cached_property
    def cross_entropy(self) -> Tensor:
        vocab_size = self.logits.size(1)
        return compute_label_smoothed_loss(self.nll, self._log_prob_sum, self.smoothing, vocab_size)

    @cached_property
    def kl_divergence(self) -> Tensor:
        """KL(q, p)."""
        self._q, teacher_partition = compute_softmax_and_log_partition(self.teacher_logits, False)
        expected_difference = (self.teacher_logits - self._values).mul_(self._q).sum(1)
        return (expected_difference - teacher_partition + self._log_partition).requires_grad_()

    def compute_grad(self, losses: Tensor, loss_scale: Tensor) -> Tensor:
        """Return the gradient of `loss_scale` * sum(losses) in the logits. Call it only once."""
        # Without q, the loss has no KL term, and a new leaf gets the gradient None.
        kl = losses.new_zeros((), requires_grad=True) if self._q is None else self.kl_divergence
        leaves = self.logits, self._log_prob_sum, kl, *(leaf for _, leaf in self._gathered)
        grad_logits, grad_sum, grad_kl, *gathered_grads = torch.autograd.grad(
            losses, leaves, torch.ones_like(losses) * loss_scale, allow_unused=True
        )
        # In the logits, log p_v has the gradient [. = v] - p, and KL(q, p) has p - q.
        gathered = [
            (indices, grad)
            for (indices, _), grad in zip(self._gathered, gathered_grads, strict=True)
            if grad is not None
        ]
        p_weights = [-grad.sum(1) for _, grad in gathered]
        p_weights += [] if grad_sum is None else [-self.logits.size(1) * grad_sum]
        p_weights += [] if grad_kl is None else [grad_kl]
        if not p_weights:
            return grad_logits
        grad = self._p.mul_(torch.stack(p_weights).sum(0)[:, None])
        if self._q is not None and grad_kl is not None:
            grad.addcmul_(self._q, -grad_kl[:, None])
        if grad_sum is not None:
            grad.add_(grad_sum[:, None])
        for indices, gathered_grad in gathered:
            grad.scatter_add_(1, indices, gathered_grad)
        return grad if grad_logits is None else grad.add_(grad_logits)
