"""The two terms of self-distillation, each with its gradient in closed form.

`student` and `teacher` are (num_tokens, dim), values are (num_tokens,), and `teacher` has no
gradient.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops.argsort import argsort_rows

EPSILON = 1e-6


def compute_pearson_and_grad(student: Tensor, teacher: Tensor) -> tuple[Tensor, Tensor]:
    """Return rho = <s, t> / (|s| |t| + 1e-6) of the centred vectors, and the gradient of -rho.

    A constant vector has no direction, so its gradient is zero, not t / 1e-6.
    """
    s = student - student.mean(-1, keepdim=True)
    t = teacher - teacher.mean(-1, keepdim=True)
    s_norm = torch.linalg.vector_norm(s, dim=-1, keepdim=True)  # (tokens, 1)
    t_norm = torch.linalg.vector_norm(t, dim=-1, keepdim=True)
    norm_product = s_norm * t_norm
    inverse = (norm_product + EPSILON).reciprocal()
    rho = (s * t).sum(-1, keepdim=True) * inverse
    inverse = inverse * (norm_product > EPSILON)
    student_coefficient = rho * inverse * t_norm / s_norm.clamp_min(torch.finfo(s.dtype).tiny)
    return rho.squeeze(-1), s.mul_(student_coefficient).addcmul_(t, inverse, value=-1)


def accumulate_rank_loss_grad(
    student: Tensor, teacher: Tensor, grad: Tensor, weight: float
) -> Tensor:
    """Return sum_i [u_i - u_(i+1)]+, and add `weight` times its gradient to `grad`.

    u is the student, reordered by the ascending sort of the teacher.
    """
    order = argsort_rows(teacher)
    u = student.gather(-1, order)
    violations = (u[:, :-1] - u[:, 1:]).relu_()
    value = violations.sum(-1)
    slopes = F.pad(violations.sign_().mul_(weight), (1, 1))  # column i is for u_(i-1) - u_i
    grad.scatter_add_(-1, order, torch.sub(slopes[:, 1:], slopes[:, :-1], out=u))
    return value
