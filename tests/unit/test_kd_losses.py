"""The teacher-based losses, against the reference."""

import pytest
import torch

import reference
import reference_kd
from factories import (
    VOCAB_SIZE,
    assert_half_precision_close,
    compute_gradients,
    compute_max_relative_error,
    make_batch,
    make_model,
    make_pairs,
)
from selfkd_plugin.criterions.kd_objective import KD_LOSSES, KDObjective
from selfkd_plugin.losses.self_distillation import SelfKDSettings

# Over 256 tokens, so that there are several chunks.
PAIRS = make_pairs([(5, 130), (2, 6), (7, 125), (1, 1)])
TEACHER_FLAGS = [
    {"seed": 2, "depth": 2},
    {"seed": 3, "depth": 1, "encoder_embed_dim": 8},
    {"seed": 4, "depth": 1, "encoder_embed_dim": 32},
]


@pytest.fixture(params=KD_LOSSES)
def loss_name(request):
    return request.param


def make_student_and_objective(loss_name, device, progress=0.0, teacher_count=1):
    teachers = tuple(
        make_model(device=device, **flags).eval().requires_grad_(False)
        for flags in TEACHER_FLAGS[:teacher_count]
    )
    return make_model(device=device), KDObjective(KD_LOSSES[loss_name], teachers, progress)


@pytest.mark.parametrize(("alpha", "teacher_count"), [(0, 1), (1, 1), (0, 3)])
def test_gradients_match_the_reference(loss_name, alpha, teacher_count, device):
    student, kd_objective = make_student_and_objective(loss_name, device, 0.3, teacher_count)
    batch = make_batch(PAIRS, device, left_pad_target=bool(alpha))
    actual, log = compute_gradients(
        student, [batch], SelfKDSettings() if alpha else None, kd_objective=kd_objective
    )
    weights = student.state_dict(), [teacher.state_dict() for teacher in kd_objective.teachers]
    objective = reference_kd.make_objective(loss_name, *weights, PAIRS, heads=2, stage=4)
    expected, totals = reference.compute_gradients(
        weights[0], PAIRS, reference.ReferenceSettings(alpha), objective=objective, heads=2
    )
    assert compute_max_relative_error(actual, expected) < 2e-5
    assert float(log["loss"]) == pytest.approx(totals["loss"], rel=1e-5)


def test_gradients_follow_the_loss_scale_and_half_precision(loss_name, device):
    (student, kd_objective), batches = (
        make_student_and_objective(loss_name, device),
        [make_batch(PAIRS, device)],
    )
    unscaled, _ = compute_gradients(student, batches, None, kd_objective=kd_objective)
    scaled, _ = compute_gradients(student, batches, None, 64.0, kd_objective=kd_objective)
    assert compute_max_relative_error({k: g / 64 for k, g in scaled.items()}, unscaled) < 1e-6
    assert not any(
        g.any()
        for g in compute_gradients(student, batches, None, 0.0, kd_objective=kd_objective)[
            0
        ].values()
    )
    bf16_gradients, _ = compute_gradients(
        student, batches, None, autocast=torch.bfloat16, kd_objective=kd_objective
    )
    assert_half_precision_close(bf16_gradients, unscaled, 0.2)


def test_no_logits_are_saved_for_the_backward_pass(loss_name, device):
    student, kd_objective = make_student_and_objective(loss_name, device, teacher_count=2)
    saved_shapes, tokens = [], sum(len(target) for _, target in PAIRS)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: saved_shapes.append(x.shape) or x, lambda x: x
    ):
        compute_gradients(student, [make_batch(PAIRS, device)], None, kd_objective=kd_objective)
    assert any(shape[:1] == (tokens,) for shape in saved_shapes)
    assert (tokens, VOCAB_SIZE) not in saved_shapes
