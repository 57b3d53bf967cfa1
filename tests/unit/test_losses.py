import math

import pytest
import torch
from torch.testing import assert_close

import reference
from selfkd_plugin.losses.cross_entropy import fused_linear_cross_entropy
from selfkd_plugin.losses.self_distillation import (
    LayerOutputs,
    compute_gradient_cosine,
    pair_layers,
)
from selfkd_plugin.losses.similarity import accumulate_rank_loss_grad, compute_pearson_and_grad
from selfkd_plugin.ops.argsort import argsort_rows


def test_pearson_by_hand():
    teacher = torch.tensor([[1.0, 2, 3]] * 3)
    rho, _ = compute_pearson_and_grad(torch.tensor([[10.0, 30, 50], [3, 2, 1], [1, 3, 2]]), teacher)
    assert rho.tolist() == pytest.approx([1, -1, 0.5], abs=1e-5)


def test_rank_order_by_hand():
    # In the teacher's order the student is 5, 2, 4, 3: it drops by 3, and then by 1.
    gradient = torch.zeros(1, 4)
    value = accumulate_rank_loss_grad(
        torch.tensor([[4.0, 5, 3, 2]]), torch.tensor([[7.0, 0, 9, 1]]), gradient, 1
    )
    assert value.tolist() == [4]
    assert gradient.tolist() == [[1, 1, -1, -1]]


@pytest.mark.parametrize("dim", [3, 7, 128, 600])
def test_both_terms_match_the_reference(dim, device):
    student, teacher = torch.randn(2, 9, dim)
    rho, gradient = compute_pearson_and_grad(student.to(device), teacher.to(device))
    rank = accumulate_rank_loss_grad(student.to(device), teacher.to(device), gradient, 0.3)

    reference_student = student.double().requires_grad_()
    rows = list(zip(reference_student, teacher.double(), strict=True))
    expected_rho = torch.stack([reference.compute_pearson(*row) for row in rows])
    expected_rank = torch.stack([reference.rank_order_loss(*row, "sum") for row in rows])
    (-expected_rho + 0.3 * expected_rank).sum().backward()
    for actual, expected in (
        (rho, expected_rho),
        (rank, expected_rank),
        (gradient, reference_student.grad),
    ):
        assert_close(actual.cpu().double(), expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("dim", [1, 2, 100, 512, 1024])
@pytest.mark.parametrize("kind", ["normal", "close", "outlier", "ties", "zero", "tiny", "huge"])
def test_argsort_is_exact(dim, kind, device):
    rows = torch.randn(50, dim)
    rows = {
        "normal": rows,
        "close": 1 + rows * 1e-6,
        "outlier": rows.index_fill(1, torch.tensor([0]), -1e9),
        "ties": rows.round(),
        "zero": rows * 0,
        "tiny": rows * 1e-35,
        "huge": rows * 1e37,
    }[kind].to(device)
    order = argsort_rows(rows)
    assert torch.equal(rows.gather(1, order), rows.sort().values)
    assert torch.equal(order.sort().values.cpu(), torch.arange(dim).expand(50, -1))


def test_argsort_of_a_non_finite_row_is_a_permutation(device):
    rows = torch.tensor([[1.0, math.nan, 0, 2], [math.inf, 1, -math.inf, 0]], device=device)
    assert argsort_rows(rows).sort().values.tolist() == [[0, 1, 2, 3]] * 2


@pytest.mark.parametrize("constant", ["student", "teacher"])
def test_constant_vector_has_no_correlation_and_no_pearson_gradient(constant, device):
    sides = {"student": torch.randn(3, 8), "teacher": torch.randn(3, 8)}
    sides[constant] = torch.tensor([[0.0], [0.3], [-2]]).expand(3, 8)
    rho, gradient = compute_pearson_and_grad(
        **{name: side.to(device) for name, side in sides.items()}
    )
    assert rho.abs().max() < 1e-5
    assert not gradient.any()


def test_adaptation_weight_is_zero_for_opposite_gradients():
    mt_grad = torch.tensor([[1.0, 0]] * 3 + [[0, 0]])
    weight, _, _ = compute_gradient_cosine(
        mt_grad, torch.tensor([[3.0, 4], [0, 1], [-3, 4], [1, 1]])
    )
    assert weight[:, 0].tolist() == pytest.approx([0.6, 0, 0, 0])


@pytest.mark.parametrize("scale", [1e-15, 1e-6, 1e12])
def test_gradient_cosine_does_not_depend_on_scale(scale, device):
    mt_grad, kd_grad = torch.randn(2, 20, 16, device=device)
    assert_close(
        compute_gradient_cosine(mt_grad * scale, kd_grad)[0],
        compute_gradient_cosine(mt_grad, kd_grad)[0],
    )


@pytest.mark.parametrize(
    ("executed_layers", "layer_numbers", "teacher", "expected"),
    [
        ([1, 2, 3], None, "next", [(1, 2), (2, "top")]),
        ([1, 2, 3], None, "last", [(1, "top"), (2, "top")]),
        ([1, 2, 3, 4], (1, 3), "next", [(1, 3), (3, "top")]),
        ([1, 3, 4], (2, 3), "next", [(3, "top")]),
        ([1, 2, 3], (), "next", []),
        ([2], None, "next", []),
    ],
)
def test_layer_pairs_skip_unselected_and_dropped_layers(
    executed_layers, layer_numbers, teacher, expected
):
    assert (
        pair_layers(LayerOutputs({k: k for k in executed_layers}, "top"), layer_numbers, teacher)
        == expected
    )


def test_cross_entropy_by_hand():
    weight = torch.tensor([[0.5], [0.25], [0.25]]).log()
    result = fused_linear_cross_entropy(torch.ones(1, 1), weight, torch.tensor([0]), 0.2)
    assert float(result.nll_loss) == pytest.approx(math.log(2))
    assert float(result.loss) == pytest.approx(0.8 * math.log(2) + 0.2 * math.log(4))


@pytest.mark.parametrize("chunk_size", [1, 7, None])
@pytest.mark.parametrize(
    ("dtype", "feature_scale", "tolerance"),
    [(None, 1, 1e-5), (None, 60, 1e-4), (torch.float16, 1, 3e-3), (torch.bfloat16, 1, 3e-2)],
)
def test_fused_cross_entropy_matches_the_reference(
    chunk_size, dtype, feature_scale, tolerance, device
):
    inputs = torch.randn(30, 8) * feature_scale, torch.randn(50, 8) / 2
    target = torch.randint(50, (30,))
    fused_inputs = [x.clone().to(device).requires_grad_() for x in inputs]
    with torch.autocast(device.type, dtype, enabled=dtype is not None):
        result = fused_linear_cross_entropy(
            *fused_inputs,
            target.to(device),
            0.1,
            chunk_size=chunk_size,
            loss_scale=64,
            count_correct=True,
        )
    (3 * result.loss).backward()

    reference_inputs = [x.double().requires_grad_() for x in inputs]
    logits = reference_inputs[0] @ reference_inputs[1].T
    loss = reference.label_smoothed_loss(logits, target, 0.1)
    (3 * loss).backward()
    assert result.loss.item() == pytest.approx(loss.item(), rel=tolerance)
    nll = reference.label_smoothed_loss(logits, target, 0).item()
    assert result.nll_loss.item() == pytest.approx(nll, rel=tolerance)
    assert result.num_correct == (logits.argmax(1) == target).sum()
    for actual, expected in zip(fused_inputs, reference_inputs, strict=True):
        assert (actual.grad.cpu() - expected.grad).norm() < tolerance * expected.grad.norm()


def test_full_logits_are_not_saved_for_backward():
    features, weight = torch.randn(600, 4, requires_grad=True), torch.randn(90, 4)
    saved_shapes = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: saved_shapes.append(x.shape), lambda x: x
    ):
        fused_linear_cross_entropy(features, weight.requires_grad_(), torch.zeros(600).long(), 0.1)
    assert saved_shapes == [(600, 4), (90, 4)]
