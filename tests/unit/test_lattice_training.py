"""A training step of `ctc_nat` and `dag_nat`, against the reference's enumeration."""

from collections import defaultdict
from itertools import combinations

import pytest
import torch

import reference
import reference_lattice
import reference_nat
from factories import (
    compute_gradients,
    compute_max_relative_error,
    make_batch,
    make_model,
    make_pairs,
)
from reference import ReferenceSettings, ReferenceTransformer, to_float64
from selfkd_plugin.criterions.ctc_nat import CTCNATLoss
from selfkd_plugin.criterions.dag_nat import DAGNATLoss
from selfkd_plugin.criterions.hint_nat import HintNATLoss
from selfkd_plugin.criterions.step_context import HintLossConfig
from selfkd_plugin.losses.self_distillation import SelfKDSettings
from selfkd_plugin.models.student import match_layers

CRITERIONS = {"ctc_nat": CTCNATLoss, "dag_nat": DAGNATLoss}
PAIRS = make_pairs([(3, 3), (3, 4), (2, 2), (1, 4), (1, 1)])  # the fourth has no alignment
PAIRS[1][1][1] = PAIRS[1][1][0]  # a repeated token
HINT_WEIGHTS = {"hint_hidden": 2, "hint_alignment": 3, "hint_regression": 0.5}
TEACHER_LAYERS = {1: 2, 2: 4}
PAD = 1


def make_student(arch, device="cpu", **flags):
    return make_model(arch, device, depth=2, **{"nat_upsample_factor": 2, **flags})


def run_step(student, batch, hint_config, self_kd=None, **settings):
    criterion_class = {**CRITERIONS, "hint_nat": HintNATLoss}[student.model_name]
    return compute_gradients(
        student,
        [batch],
        self_kd,
        hint_config=hint_config,
        criterion_class=criterion_class,
        **settings,
    )


@pytest.fixture
def teacher(device):
    return make_model(device=device, seed=2, depth=4).eval()


@pytest.fixture
def glances(monkeypatch):
    """Record the first pass's output and the Glance of each step."""
    records = []
    for criterion_class in CRITERIONS.values():

        def sample_glance(self, model, output, *args, original=criterion_class.sample_glance):
            records.append((output, original(self, model, output, *args)))
            return records[-1][1]

        monkeypatch.setattr(criterion_class, "sample_glance", sample_glance)
    return records


def compute_reference_loss(arch, model, layers, target, revealed=()):
    """Return the loss, each token's position in the best alignment, and that alignment's errors."""
    log_probs = reference_nat.compute_logits(model, layers).log_softmax(1)
    predictions = log_probs.argmax(1).tolist()
    if arch == "ctc_nat":
        alignments, scores = reference_lattice.score_ctc_alignments(log_probs, target)
        if not alignments:
            return None, None, 0
        best = alignments[scores.argmax()]
        loss = -0.9 * scores.logsumexp(0) - 0.1 * log_probs.mean(1).sum()
        num_errors = sum(a != b for a, b in zip(best, predictions, strict=True))
        return loss, reference_lattice.get_ctc_token_positions(best), num_errors
    transitions = reference_lattice.compute_transitions(model, layers[max(layers)])
    paths, scores = reference_lattice.score_dag_paths(log_probs, transitions, target, revealed)
    if not paths:
        return None, None, 0
    best = paths[scores.argmax()]
    num_errors = sum(predictions[u] != token for u, token in zip(best, [0, *target], strict=True))
    return -scores.logsumexp(0), list(best[1:]), num_errors


def compute_reference_hints(student, teacher, layers, pair, positions):
    """`positions` maps each target token that gets a hint to its decoder position."""
    teacher_layers, terms = reference_nat.run_teacher_layers(teacher, *pair), defaultdict(float)
    tokens, rows = list(positions), list(positions.values())
    for k, teacher_k in TEACHER_LAYERS.items():
        states = layers[k][rows], teacher_layers[teacher_k][tokens]
        terms["hint_regression"] += (states[0] - states[1]).square().mean(1).sum()
        for s, t in combinations(range(len(rows)), 2):
            penalty = reference_nat.compute_pair_penalty(*states, s, t, (0.1, 0.9))
            terms["hint_hidden"] += penalty * 2 / (len(rows) - 1)
        p = torch.stack(student.attention_weights[f"decoder.layers.{k - 1}.encoder_attn"])[:, rows]
        q = teacher.attention_weights[f"decoder.layers.{teacher_k - 1}.encoder_attn"]
        q = torch.stack(q)[:, tokens]
        terms["hint_alignment"] += (q * (q / p).log()).sum() / len(q)
    return {name: value / len(TEACHER_LAYERS) for name, value in terms.items()}


def register_distillation_hooks(stacks):
    for outputs in stacks:
        for pair in reference.pair_layers(outputs, None, "next"):
            reference.register_distillation_hook(*pair, ReferenceSettings(), defaultdict(float))


@pytest.mark.parametrize("mode", ["plain", "hints", "glancing", "self-distillation"])
@pytest.mark.parametrize("arch", CRITERIONS)
def test_gradients_and_logs_match_enumeration(arch, mode, teacher, glances, device):
    student, has_hints = make_student(arch, device), mode in ("hints", "glancing")
    padding = {"left_pad_source": False, "left_pad_target": True} if mode == "hints" else {}
    batch, config = make_batch(PAIRS, device, **padding), HintLossConfig()
    if has_hints:
        ratio = 0.5 * (mode == "glancing")
        config = HintLossConfig(teacher, *HINT_WEIGHTS.values(), glancing_ratio=ratio)
    self_kd = SelfKDSettings() if mode == "self-distillation" else None
    actual, log = run_step(student, batch, config, self_kd, smoothing=0.1 * (arch == "ctc_nat"))

    model = ReferenceTransformer(to_float64(student.state_dict()), 2)
    reference_teacher = ReferenceTransformer(to_float64(teacher.state_dict()), 2)
    totals, num_revealed = defaultdict(float), 0
    for row, index in enumerate(batch["id"]):
        source, target = PAIRS[index][0], PAIRS[index][1].tolist()
        stacks = reference_lattice.run_student(model, source, 2)
        loss, positions, num_errors = compute_reference_loss(arch, model, stacks[1], target)
        revealed = {}
        if glances:
            tokens = glances[0][1].revealed_tokens[row, : 2 * len(source)].tolist()
            revealed = {u: token for u, token in enumerate(tokens) if token != PAD}
            num_revealed += len(revealed)
        if loss is None:
            assert not revealed
            continue
        if glances:
            path = [0, *positions]
            if arch == "dag_nat":
                assert len(revealed) == round(0.5 * num_errors)
                assert revealed.items() <= set(zip(path, [0, *target], strict=True))
            else:  # a token's first position has that token
                assert all(revealed.get(u, y) == y for u, y in zip(positions, target, strict=True))
            fixed = [(i, u) for i, u in enumerate(path) if u in revealed]
            stacks = reference_lattice.run_student(model, source, 2, revealed.items())
            loss = compute_reference_loss(arch, model, stacks[1], target, fixed)[0]
        terms = {"loss": loss}
        if has_hints:
            hinted = {t: u for t, u in enumerate(positions) if u not in revealed}
            terms |= compute_reference_hints(
                model, reference_teacher, stacks[1], PAIRS[index], hinted
            )
        if self_kd:
            register_distillation_hooks(stacks)
        sum(HINT_WEIGHTS.get(name, 1) * value for name, value in terms.items()).backward()
        for name, value in terms.items():
            totals[name] += float(torch.as_tensor(value).detach())

    expected = {name: w.grad for name, w in model.weights.items() if w.grad is not None}
    assert compute_max_relative_error(actual, expected) < 1e-4
    assert {name: float(log[name]) for name in totals} == pytest.approx(totals, rel=1e-4)
    assert log["unaligned_pairs"] == 1
    assert (num_revealed > 2) == (mode == "glancing")


def test_hint_nat_self_distillation_matches_the_reference(device):
    student, pairs = make_model("hint_nat", device), PAIRS[:3]
    actual, log = run_step(student, make_batch(pairs, device), HintLossConfig(), SelfKDSettings())
    model = ReferenceTransformer(to_float64(student.state_dict()), 2)
    for source, target in pairs:
        encoder = model.run_stack("encoder", source)
        x = reference_nat.soft_copy(model.embed_tokens("encoder", source), len(target))
        x = x + reference.make_sinusoidal_positions(*x.shape)
        decoder = model.run_layers("decoder", x, ~torch.eye(len(x), dtype=torch.bool), encoder[3])
        register_distillation_hooks([encoder, decoder])
        logits = reference_nat.compute_logits(model, decoder)
        reference.label_smoothed_loss(logits, target, 0.1).backward()
    expected = {name: w.grad for name, w in model.weights.items() if w.grad is not None}
    assert compute_max_relative_error(actual, expected) < 1e-4
    assert log["kd_pairs"] == 2 * sum(len(source) + len(target) for source, target in pairs)


def test_layers_are_matched_evenly_up_to_the_top():
    assert match_layers(3, 3) == {1: 1, 2: 2, 3: 3}
    assert match_layers(4, 6) == {1: 1, 2: 3, 3: 4, 4: 6}
    assert match_layers(1, 6) == {1: 6}


def test_ctc_glancing_reveals_positions_at_the_ratio_times_the_error_rate(glances, device):
    student, pair = make_student("ctc_nat", device), PAIRS[0]
    run_step(student, make_batch([pair] * 400, device), HintLossConfig(glancing_ratio=0.4))
    model = ReferenceTransformer(to_float64(student.state_dict()), 2)
    layers = reference_lattice.run_student(model, pair[0], 2)[1]
    num_errors = compute_reference_loss("ctc_nat", model, layers, pair[1].tolist())[2]
    rate = (glances[0][1].revealed_tokens != PAD).float().mean().item()
    assert 0 < rate == pytest.approx(0.4 * num_errors / 6, abs=0.03)


@pytest.mark.parametrize("arch", CRITERIONS)
def test_both_glancing_passes_have_the_same_dropout_masks(arch, device):
    student, outputs = make_student(arch, device, dropout=0.3), []
    student.decoder.layers[1].register_forward_hook(lambda *args: outputs.append(args[2][0]))
    run_step(student, make_batch(PAIRS, device), HintLossConfig(glancing_ratio=1e-9))
    torch.testing.assert_close(outputs[0], outputs[1])


@pytest.mark.parametrize("autocast", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("arch", CRITERIONS)
def test_gradients_follow_the_loss_scale_and_are_zero_for_a_dummy_batch(
    arch, autocast, teacher, device
):
    student = make_student(arch, device, decoder_learned_pos=True, nat_decoder_input="placeholder")
    batch, config = make_batch(PAIRS, device), HintLossConfig(teacher, 1, 1, glancing_ratio=0.5)
    gradients = {}
    for scale in 0, 1, 16:
        torch.manual_seed(0)
        gradients[scale], _ = run_step(
            student, batch, config, SelfKDSettings(), autocast=autocast, scale=scale
        )
    assert set(gradients[1]) == set(dict(student.named_parameters(remove_duplicate=False)))
    assert not any(gradient.any() for gradient in gradients[0].values())
    unscaled = {name: gradient / 16 for name, gradient in gradients[16].items()}
    assert compute_max_relative_error(unscaled, gradients[1]) < 0.02


@pytest.mark.parametrize("arch", CRITERIONS)
def test_batch_with_no_alignment_has_zero_loss_and_gradients(arch, teacher, device):
    config = HintLossConfig(teacher, 1, 1, 1, glancing_ratio=0.5)
    batch = make_batch(make_pairs([(1, 5), (2, 9)]), device)
    gradients, log = run_step(make_student(arch, device), batch, config)
    assert (log["loss"], log["nll_loss"], log["unaligned_pairs"]) == (0, 0, 2)
    assert not any(gradient.any() for gradient in gradients.values())
