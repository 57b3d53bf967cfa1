"""Property tests of the losses, on seeded random inputs."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from selfkd_plugin.losses.cross_entropy import fused_linear_cross_entropy
from selfkd_plugin.losses.hints import alignment_hint_loss, hidden_hint_loss
from selfkd_plugin.losses.self_distillation import compute_gradient_cosine
from selfkd_plugin.losses.similarity import accumulate_rank_loss_grad, compute_pearson_and_grad

TOLERANCE = {"atol": 1e-4, "rtol": 1e-4}


@pytest.fixture(params=range(8))
def rng(request):
    torch.manual_seed(request.param)
    return random.Random(request.param)


@pytest.fixture
def student_teacher(rng, device):
    """A student and a teacher, each (num_tokens, dim)."""
    return torch.randn(2, rng.randint(1, 20), rng.choice([5, 16, 33, 256])).to(device)


def sample_scale(rows):
    return 0.5 + 3 * torch.rand_like(rows[..., :1])


def sample_shift(rows):
    return 3 * torch.randn_like(rows[..., :1])


def compute_rank_loss(student, teacher):
    gradient = torch.zeros_like(student)
    return accumulate_rank_loss_grad(student, teacher, gradient, 1), gradient


def test_pearson_is_invariant_to_shift_and_positive_scale(student_teacher):
    student, teacher = student_teacher
    rho, gradient = compute_pearson_and_grad(student, teacher)
    scale = sample_scale(student)
    transformed = compute_pearson_and_grad(
        student * scale + sample_shift(student),
        teacher * sample_scale(teacher) + sample_shift(teacher),
    )
    assert_close(transformed, (rho, gradient / scale), **TOLERANCE)
    assert_close(compute_pearson_and_grad(teacher, -student)[0], -rho, **TOLERANCE)


def test_rank_loss_is_invariant_to_monotonic_teacher_transforms(student_teacher):
    student, teacher = student_teacher
    ranks = teacher.argsort().argsort().float()
    for monotonic in ranks, ranks**3 - 1e4, (ranks / 8).exp(), -1 / (1 + ranks), teacher * 2**-60:
        assert_close(
            compute_rank_loss(student, monotonic),
            compute_rank_loss(student, teacher),
            atol=0,
            rtol=0,
        )
    assert not compute_rank_loss(ranks, teacher)[0].any()


def test_rank_loss_is_shift_invariant_and_scale_equivariant(student_teacher):
    student, teacher = student_teacher
    (value, gradient), scale = compute_rank_loss(student, teacher), sample_scale(student)
    transformed = compute_rank_loss(student * scale + sample_shift(student), teacher)
    assert_close(transformed, (value * scale[:, 0], gradient), **TOLERANCE)


@pytest.mark.parametrize("loss_fn", [compute_pearson_and_grad, compute_rank_loss])
def test_similarity_losses_are_invariant_to_feature_permutation(student_teacher, loss_fn):
    order = torch.randperm(student_teacher.size(-1))
    value, gradient = loss_fn(*student_teacher)
    assert_close(loss_fn(*student_teacher[..., order]), (value, gradient[:, order]), **TOLERANCE)


def test_adapted_gradient_never_opposes_the_translation_gradient(student_teacher):
    mt_grad, kd_grad = student_teacher
    weight = compute_gradient_cosine(mt_grad, kd_grad)[0]
    assert ((weight * kd_grad * mt_grad).sum(-1) >= 0).all()
    assert_close(
        weight + compute_gradient_cosine(mt_grad, -kd_grad)[0],
        F.cosine_similarity(*student_teacher).abs()[:, None],
    )


def compute_cross_entropy(features, weight, target, chunk=None):
    """Return the loss, the NLL and both gradients."""
    inputs = [x.clone().requires_grad_() for x in (features, weight)]
    result = fused_linear_cross_entropy(*inputs, target, 0.1, chunk_size=chunk)
    return result.loss, result.nll_loss, *torch.autograd.grad(result.loss, inputs)


@pytest.fixture
def loss_inputs(rng, device):
    num_tokens, vocab_size, dim = rng.randint(1, 40), rng.randint(2, 60), rng.randint(1, 12)
    tensors = (
        torch.randn(num_tokens, dim),
        torch.randn(vocab_size, dim),
        torch.randint(vocab_size, (num_tokens,)),
    )
    return [x.to(device) for x in tensors]


def test_cross_entropy_is_invariant_to_chunk_size_and_permutation(loss_inputs, rng):
    features, weight, target = loss_inputs
    loss, nll, features_grad, weight_grad = compute_cross_entropy(*loss_inputs)
    token_order, vocab_order = (torch.randperm(len(x), device=x.device) for x in (features, weight))
    target, chunk = vocab_order.argsort()[target[token_order]], rng.randint(1, len(target))
    actual = compute_cross_entropy(features[token_order], weight[vocab_order], target, chunk)
    assert_close(
        actual, (loss, nll, features_grad[token_order], weight_grad[vocab_order]), **TOLERANCE
    )


def test_cross_entropy_is_invariant_to_logit_shift(loss_inputs):
    features, weight, target = loss_inputs
    shifted = compute_cross_entropy(features, weight + 3 * torch.randn_like(weight[0]), target)
    assert_close(shifted, compute_cross_entropy(*loss_inputs), **TOLERANCE)


@pytest.fixture
def non_pad_mask(rng, device):
    return (torch.arange(7) < torch.tensor([[7], [1], [rng.randint(2, 6)]])).to(device)


def compute_loss_and_grad(loss_fn, student, *args):
    student = student.clone().requires_grad_()
    value = loss_fn(student, *args)
    assert value > 0
    return value, torch.autograd.grad(value, student)[0]


def test_hidden_hint_is_invariant_to_scale_and_padding(non_pad_mask):
    student, teacher = torch.randn(2, *non_pad_mask.shape, 6, device=non_pad_mask.device)
    value, gradient = compute_loss_and_grad(
        hidden_hint_loss, student, teacher, non_pad_mask, 0.1, 0.9
    )
    assert not gradient[~non_pad_mask].any()
    scale = sample_scale(student)
    scaled = compute_loss_and_grad(
        hidden_hint_loss, student * scale, teacher * sample_scale(teacher), non_pad_mask, 0.1, 0.9
    )
    assert_close(scaled, (value, gradient / scale), **TOLERANCE)
    padded = (F.pad(x, (0, 0, 2, 3), value=5) for x in (student, teacher))
    actual = compute_loss_and_grad(hidden_hint_loss, *padded, F.pad(non_pad_mask, (2, 3)), 0.1, 0.9)
    assert_close(actual, (value, F.pad(gradient, (0, 0, 2, 3))), **TOLERANCE)


def test_alignment_hint_is_invariant_to_shift_and_padding(non_pad_mask):
    student, teacher = torch.randn(
        2, len(non_pad_mask), 2, non_pad_mask.size(1), 5, device=non_pad_mask.device
    )
    value, gradient = compute_loss_and_grad(alignment_hint_loss, student, teacher, non_pad_mask)
    assert alignment_hint_loss(teacher + sample_shift(teacher), teacher, non_pad_mask).abs() < 1e-4
    padded = (
        F.pad(F.pad(x + sample_shift(x), (0, 0, 2, 3)), (1, 2), value=-torch.inf)
        for x in (student, teacher)
    )
    actual = compute_loss_and_grad(alignment_hint_loss, *padded, F.pad(non_pad_mask, (2, 3)))
    assert_close(actual, (value, F.pad(gradient, (1, 2, 2, 3))), **TOLERANCE)
