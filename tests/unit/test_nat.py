"""The non-autoregressive model, its loss and its decoding, against the reference."""

import pytest
import torch
from torch.testing import assert_close

import reference_nat
from factories import (
    compute_gradients,
    compute_max_relative_error,
    make_batch,
    make_model,
    make_pairs,
    make_task,
)
from reference import ReferenceTransformer, to_float64
from selfkd_plugin.criterions import hint_nat
from selfkd_plugin.criterions.hint_nat import HintNATLoss
from selfkd_plugin.criterions.step_context import HintLossConfig
from selfkd_plugin.generation.nat_generator import NATGenerator
from selfkd_plugin.losses.hints import alignment_hint_loss, hidden_hint_loss
from selfkd_plugin.modules.layout import PackedLayout

PAIRS = make_pairs([(5, 3), (2, 6), (7, 9), (1, 1)])
HINT_NAMES = "hint_hidden", "hint_alignment", "hint_regression"


@pytest.fixture
def student(device):
    return make_model("hint_nat", device, share_all_embeddings=True)


@pytest.fixture
def teacher(device):
    return make_model(device=device, seed=2).eval()


def compute_hint_gradients(student, batch, hint_config, **settings):
    return compute_gradients(
        student, [batch], None, hint_config=hint_config, criterion_class=HintNATLoss, **settings
    )


def compute_reference(student, teacher, weights, **settings):
    used = {name: weight for name, weight in zip(HINT_NAMES, weights, strict=True) if weight}
    return reference_nat.compute_gradients(
        student.state_dict(), teacher.state_dict(), PAIRS, used, 2, **settings
    )


def test_hidden_hint_by_hand():
    # The student's cosines are 0.6, 0 and 0.8. The second is below 0.1, and the teacher's third
    # is above 0.9, so only the first is penalised.
    student = torch.tensor([[[1.0, 0], [3, 4], [0, 1], [1, 0]]])
    teacher = torch.tensor([[[1.0, 0], [0, 1], [0, 2], [0, 1]]])
    value = hidden_hint_loss(student, teacher, torch.tensor([[True, True, True, False]]), 0.1, 0.9)
    assert value.item() == pytest.approx(-torch.tensor(0.4).log().item())


def test_alignment_hint_by_hand():
    student, teacher = (torch.tensor([[[p]]]).log() for p in ([0.25, 0.75, 0], [0.5, 0.5, 0]))
    value = alignment_hint_loss(student, teacher, torch.tensor([[True]]))
    assert value.item() == pytest.approx(0.5 * torch.tensor(4 / 3).log().item())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_identical_states_give_a_finite_hint_in_half_precision(dtype, device):
    states = torch.ones(1, 3, 8, dtype=dtype, device=device, requires_grad=True)
    mask = torch.ones(1, 3, dtype=torch.bool, device=device)
    with torch.autocast(device.type, dtype):
        value = hidden_hint_loss(states, torch.eye(3, 8, device=device)[None], mask, 0.1, 0.9)
    value.backward()
    assert value.item() == pytest.approx(3 * 9.21, rel=1e-3)
    assert states.grad.isfinite().all()


@pytest.mark.parametrize("padding", [{}, {"left_pad_source": False, "left_pad_target": True}])
@pytest.mark.parametrize("weights", [(0, 0, 0), (5, 0, 0), (0, 1, 0), (2, 3, 0.5)], ids=str)
def test_gradients_and_logs_match_the_reference(student, teacher, weights, padding, device):
    batch = make_batch(PAIRS, device, pad_to_multiple=4, **padding)
    actual, log = compute_hint_gradients(
        student, batch, HintLossConfig(teacher if any(weights) else None, *weights, 0.2, 0.7)
    )
    expected, totals = compute_reference(student, teacher, weights, thresholds=(0.2, 0.7))
    assert compute_max_relative_error(actual, expected) < 2e-5
    for name, total in totals.items():
        assert 0 < total == pytest.approx(float(log[name]), rel=1e-4), name
    assert all(parameter.grad is None for parameter in teacher.parameters())


def test_glancing_trains_and_hints_only_the_unrevealed_positions(
    student, teacher, device, monkeypatch
):
    revealed_positions, batch = [[1], [0, 2, 5], [], []], make_batch(PAIRS, device)
    flags = [j in revealed_positions[i] for i in batch["id"] for j in range(len(PAIRS[i][1]))]
    monkeypatch.setattr(
        hint_nat, "sample_glancing_mask", lambda *_: torch.tensor(flags, device=device)
    )
    actual, _ = compute_hint_gradients(
        student, batch, HintLossConfig(teacher, 5, 1, 0.5, glancing_ratio=0.5)
    )
    expected, _ = compute_reference(
        student, teacher, (5, 1, 0.5), revealed_positions=revealed_positions
    )
    assert compute_max_relative_error(actual, expected) < 2e-5


def test_glancing_reveals_a_fraction_of_the_wrong_tokens_at_random(student, device):
    batch = make_batch(make_pairs([(4, 9), (4, 12)]), device)
    source, layout = (
        student.encode(batch["net_input"]["src_tokens"]),
        PackedLayout(batch["target"] != 1),
    )
    target = student.decoder.output_layer(student.decoder.decode(source, layout).features).argmax(
        -1
    )
    target[:7] = 0  # seven errors in the first sentence, and none in the second
    draws = [hint_nat.sample_glancing_mask(student, source, layout, target, 0.5) for _ in range(30)]
    counts = layout.unpack(torch.stack(draws, 1).long())
    assert counts.sum(1).tolist() == [[3] * 30, [0] * 30]
    assert counts[0, : layout.lengths[0]].any(1).all()


@pytest.mark.parametrize("autocast", [torch.bfloat16, torch.float16])
def test_gradients_are_finite_under_autocast_and_zero_for_a_dummy_batch(teacher, autocast, device):
    student = make_model("hint_nat", device, nat_predict_length=True, dropout=0.1)
    hint_config, batch = (
        HintLossConfig(teacher, 5, 1, 1, glancing_ratio=0.5),
        make_batch(PAIRS, device),
    )
    actual, _ = compute_hint_gradients(student, batch, hint_config, autocast=autocast)
    assert set(actual) == set(dict(student.named_parameters(remove_duplicate=False)))
    assert all(gradient.isfinite().all() for gradient in actual.values())
    assert not any(
        g.any() for g in compute_hint_gradients(student, batch, hint_config, scale=0)[0].values()
    )


def test_length_predictor_learns_the_lengths(device):
    student, batch = (
        make_model("hint_nat", device, nat_predict_length=True),
        make_batch(PAIRS, device),
    )
    optimizer = torch.optim.Adam(student.parameters(), 0.005)
    for _ in range(100):
        compute_hint_gradients(student, batch, HintLossConfig())
        optimizer.step()
    actual = generate_hypotheses(student, PAIRS[:3], device)
    assert [len(hypotheses[0]["tokens"]) for hypotheses in actual] == [3, 6, 9]


def generate_hypotheses(student, pairs, device, teacher=None, candidates=1, **settings):
    generator = NATGenerator(make_task().tgt_dict, candidates, lambda _: teacher, **settings)
    batch = make_batch(pairs, device)
    actual = generator.generate([student.eval()], batch)
    return [actual[row] for row in batch["id"].argsort()]


@pytest.mark.parametrize("offset", [-2, 3])
def test_output_is_the_argmax_token_at_each_position(student, offset, device):
    student.length_offset.fill_(offset)
    model = ReferenceTransformer(to_float64(student.state_dict()), 2)
    for (source, _), (actual,) in zip(
        PAIRS, generate_hypotheses(student, PAIRS, device), strict=True
    ):
        length = max(len(source) + offset, 2)
        logits = reference_nat.compute_logits(
            model, reference_nat.run_student_layers(model, source, length)
        )
        assert actual["tokens"].tolist() == [*(logits[:-1, 3:].argmax(1) + 3).tolist(), 2]


def test_teacher_ranks_the_lengths_around_the_offset(student, teacher, device):
    student.length_offset.fill_(6)
    model = ReferenceTransformer(to_float64(teacher.state_dict()), 2)
    for (source, _), actual in zip(
        PAIRS, generate_hypotheses(student, PAIRS, device, teacher, 9), strict=True
    ):
        assert sorted(len(h["tokens"]) - len(source) for h in actual) == list(range(2, 11))
        expected = [
            reference_nat.compute_teacher_score(model, source, h["tokens"].cpu()) for h in actual
        ]
        assert [float(h["score"]) for h in actual] == pytest.approx(
            sorted(expected)[::-1], rel=1e-5
        )


@pytest.mark.parametrize("settings", [{}, {"candidates": 5, "collapse_repeats": True}], ids=str)
@pytest.mark.parametrize("predict", [False, True])
def test_sentence_decodes_the_same_alone_and_in_a_batch(teacher, settings, predict, device):
    student = make_model("hint_nat", device, nat_predict_length=predict)
    batched = generate_hypotheses(student, PAIRS, device, teacher, **settings)
    unbatched = [
        generate_hypotheses(student, [pair], device, teacher, **settings)[0] for pair in PAIRS
    ]
    assert_close(batched, unbatched, atol=1e-4, rtol=1e-4)


def test_repeats_are_collapsed_only_with_collapse_repeats(student, device):
    student.length_offset.fill_(9)
    uncollapsed, collapsed = (
        [
            h[0]["tokens"]
            for h in generate_hypotheses(student, PAIRS, device, collapse_repeats=collapse)
        ]
        for collapse in (False, True)
    )
    assert sum(map(len, collapsed)) < sum(map(len, uncollapsed))
    assert_close(collapsed, [tokens.unique_consecutive() for tokens in uncollapsed])
