"""The losses of --aio-kd, --seer-forcing and --bert-kd, against the reference."""

from collections import Counter
from types import SimpleNamespace

import pytest
import torch

import reference
import reference_kd
from factories import (
    VOCAB_SIZE,
    assert_half_precision_close,
    compute_gradients,
    compute_max_relative_error,
    make_augmented_batch,
    make_batch,
    make_model,
    make_pairs,
    make_task,
)
from selfkd_plugin.criterions.aio_kd import AIOKDObjective
from selfkd_plugin.criterions.bert_kd import BertKDObjective
from selfkd_plugin.criterions.seer_forcing import SeerForcingObjective
from selfkd_plugin.criterions.self_distillation import SelfKDCrossEntropy
from selfkd_plugin.criterions.step_context import StepContext
from selfkd_plugin.errors import UserError
from selfkd_plugin.losses import bert_kd, joint_cross_entropy
from selfkd_plugin.losses.aio_kd import AIOKDSettings
from selfkd_plugin.losses.self_distillation import SelfKDSettings
from selfkd_plugin.models.seer import SeerDecoder
from selfkd_plugin.training.methods.aio_kd import AIOKDMethod
from selfkd_plugin.training.methods.selection import select_training_method

PAIRS = make_pairs([(5, 3), (2, 7), (7, 2), (1, 1)])
STUDENT_DEPTHS = (2, 1), (3, 2)
NETWORKS = {"post-norm": {}, "pre-norm": {"pre_norm": True}, "paper": {"normalize_residual": True}}


@pytest.fixture(autouse=True)
def use_small_chunks(monkeypatch):
    """Chunks of 2 to 5 tokens, so that PAIRS has several and the last is shorter."""
    monkeypatch.setattr(joint_cross_entropy, "MIN_CHUNK_SIZE", 10)
    monkeypatch.setattr(joint_cross_entropy, "get_chunk_size", lambda weight: 0)
    monkeypatch.setattr(bert_kd, "get_chunk_size", lambda weight: 5)


def assert_matches_reference(
    model, batch, objective, reference_objective, alpha, network, rdrop_weight=0.0
):
    """Compare the loss, the logged loss and the gradients, with self-distillation if `alpha`."""
    reference_losses = []

    def record_loss(*arguments):
        reference_losses.append(reference_objective(*arguments))
        return reference_losses[-1]

    settings = reference.ReferenceSettings(alpha)
    expected, totals = reference.compute_gradients(
        model.state_dict(), PAIRS, settings, objective=record_loss, heads=2, **network
    )
    step = {"kd_objective": objective, "rdrop_weight": rdrop_weight}
    actual, log = compute_gradients(model, [batch], SelfKDSettings() if alpha else None, **step)
    assert compute_max_relative_error(actual, expected) < 2e-5
    assert float(log["loss"]) == pytest.approx(totals["loss"], rel=1e-5)
    criterion = SelfKDCrossEntropy(make_task(), False, 0.1)
    with criterion.use_step_context(StepContext(**step)):
        loss, _, _ = criterion(model, batch)
    assert loss.item() == pytest.approx(sum(reference_losses).item(), rel=1e-5)


def make_reference_model(model, network):
    return reference.ReferenceTransformer(reference.to_float64(model.state_dict()), 2, **network)


@pytest.mark.parametrize(
    ("network", "alpha", "mutual_weight", "student_depths"),
    [
        ("post-norm", 0, 0.5, STUDENT_DEPTHS),
        ("post-norm", 1, 0.5, STUDENT_DEPTHS[::-1]),
        ("pre-norm", 1, 0.0, STUDENT_DEPTHS),
        ("paper", 1, 0.5, STUDENT_DEPTHS),
    ],
)
def test_aio_kd_matches_the_reference(network, alpha, mutual_weight, student_depths, device):
    model = make_model(device=device, **NETWORKS[network])
    initial = make_reference_model(model, NETWORKS[network])
    teacher_loss, *student_losses = (
        reference_kd.compute_batch_loss(initial, PAIRS, d) for d in (None, *student_depths)
    )
    detach_ratio = sum(student_losses) / 2 / teacher_loss  # detaches for exactly one student
    settings = AIOKDSettings(mutual_weight=mutual_weight, detach_ratio=detach_ratio)
    assert_matches_reference(
        model,
        make_batch(PAIRS, device, left_pad_target=bool(alpha)),
        AIOKDObjective(student_depths, settings),
        reference_kd.make_aio_kd_objective(
            initial, PAIRS, student_depths, detach_ratio, mutual_weight
        ),
        alpha,
        NETWORKS[network],
    )


def test_aio_kd_with_rdrop_matches_the_reference(device):
    model = make_model(device=device)
    batch, passes = make_augmented_batch(PAIRS, device, distinct_passes=True, consistency_weight=3)
    # The collater sorts the pairs by source length, and these lengths are distinct.
    tokens, lengths = passes[1].source
    by_length = {len(x): x for x in torch.from_numpy(tokens.copy()).split(lengths.tolist())}
    reference_objective = reference_kd.make_aio_kd_objective(
        make_reference_model(model, {}),
        PAIRS,
        STUDENT_DEPTHS,
        detach_ratio=1.1,
        second_sources=[by_length[len(source)] for source, _ in PAIRS],
    )
    objective = AIOKDObjective(STUDENT_DEPTHS)
    assert_matches_reference(model, batch, objective, reference_objective, 0, {}, rdrop_weight=3)


def make_aio_kd_method(**flags):
    task, cfg = make_task(aio_kd=True, **flags), SimpleNamespace(common=SimpleNamespace(seed=1))
    return AIOKDMethod(SimpleNamespace(task=task, cfg=cfg, get_model=make_model))


def test_aio_kd_draws_students_uniformly_and_starts_mutual_learning_in_the_second_stage():
    method = make_aio_kd_method(aio_kd_first_stage_updates=2, aio_kd_mutual_weight=0.7)
    objectives = [method.build_objective(update, is_dry_run=False) for update in range(900)]
    assert [objective.settings.mutual_weight for objective in objectives[:4]] == [0, 0, 0.7, 0.7]
    counts = Counter(objective.student_depths for objective in objectives)
    depths = (2, 2), (3, 2), (3, 3)
    expected = {(first, second): 100 for first in depths for second in depths}
    assert counts == pytest.approx(expected, abs=35)


def test_aio_kd_rejects_students_deeper_than_the_model():
    with pytest.raises(UserError, match=r"--aio-kd-min-layers must be from 1 to 3 .* got 4"):
        make_aio_kd_method(aio_kd_first_stage_updates=0, aio_kd_min_layers=4)


def make_model_with_seer(device, **flags):
    model = make_model(**flags)
    model.seer_decoder = SeerDecoder(model.decoder)
    return model.to(device)


@pytest.mark.parametrize(("network", "alpha"), [("post-norm", 0), ("pre-norm", 1), ("paper", 1)])
def test_seer_forcing_matches_the_reference(network, alpha, device):
    assert_matches_reference(
        make_model_with_seer(device, depth=2, **NETWORKS[network]),
        make_batch(PAIRS, device, left_pad_target=bool(alpha)),
        SeerForcingObjective(alpha=0.3),
        reference_kd.make_seer_forcing_objective(PAIRS, alpha=0.3),
        alpha,
        NETWORKS[network],
    )


def make_batch_with_top_logits(device, **padding):
    """Return the batch of PAIRS, and each pair's random top logits, in which tokens may repeat."""
    shapes = [(len(target), 8) for _, target in PAIRS]
    top_logits = [(torch.randint(VOCAB_SIZE, s), (10 * torch.randn(s)).half()) for s in shapes]
    batch = make_batch(PAIRS, device, **padding)
    rows = [top_logits[index] for index in batch["id"]]
    batch["teacher_logits"] = tuple(torch.cat(x).to(device) for x in zip(*rows, strict=True))
    return batch, top_logits


@pytest.mark.parametrize("alpha", [0, 1])
def test_bert_kd_matches_the_reference(alpha, device):
    batch, top_logits = make_batch_with_top_logits(device, left_pad_target=bool(alpha))
    assert_matches_reference(
        make_model(device=device),
        batch,
        BertKDObjective(bert_kd.BertKDSettings(weight=0.3, temperature=7)),
        reference_kd.make_bert_kd_objective(PAIRS, top_logits, weight=0.3, temperature=7),
        alpha,
        network={},
    )


@pytest.fixture(params=["aio-kd", "seer-forcing", "bert-kd"])
def method_step(request, device):
    """A model, a batch and an objective."""
    if request.param == "aio-kd":
        return make_model(device=device), make_batch(PAIRS, device), AIOKDObjective(STUDENT_DEPTHS)
    if request.param == "bert-kd":
        return make_model(device=device), make_batch_with_top_logits(device)[0], BertKDObjective()
    return make_model_with_seer(device), make_batch(PAIRS, device), SeerForcingObjective()


def test_gradients_follow_the_loss_scale_and_half_precision(method_step):
    model, batch, objective = method_step

    def compute_scaled_gradients(scale, autocast=None):
        arguments = model, [batch], SelfKDSettings(), scale, autocast
        return compute_gradients(*arguments, kd_objective=objective)[0]

    unscaled, scaled = compute_scaled_gradients(1.0), compute_scaled_gradients(64.0)
    assert unscaled.keys() == dict(model.named_parameters()).keys()
    assert compute_max_relative_error({k: g / 64 for k, g in scaled.items()}, unscaled) < 1e-6
    assert not any(gradient.any() for gradient in compute_scaled_gradients(0.0).values())
    assert_half_precision_close(compute_scaled_gradients(1.0, torch.bfloat16), unscaled, 0.2)


def test_no_logits_are_saved_for_the_backward_pass(method_step):
    (model, batch, objective), saved_shapes = method_step, []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: saved_shapes.append(x.shape) or x, lambda x: x
    ):
        compute_gradients(model, [batch], None, kd_objective=objective)
    assert (VOCAB_SIZE, 16) in saved_shapes  # the gradient of the output projection
    # The other tensors that end in VOCAB_SIZE are the transposed weights of 3 * 16 outputs.
    assert {shape for shape in saved_shapes if shape[-1:] == (VOCAB_SIZE,)} <= {(16, VOCAB_SIZE)}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"aio_kd_weight": 2}, "--aio-kd-weight 2.0 needs --aio-kd"),
        ({"aio_kd": True, "aio_kd_weight": -1}, "--aio-kd-weight must be 0 or more"),
        ({"aio_kd": True, "seer_forcing": True}, "--aio-kd cannot be combined with --seer-forcing"),
        ({"aio_kd": True, "kd_method": "word"}, "--aio-kd cannot be combined with --kd-method"),
        ({"seer_forcing": True, "consistency_weight": 1}, "combined with --consistency-weight"),
        ({"bert_kd": True, "both_directions_updates": 1}, "with --both-directions-updates"),
    ],
)
def test_conflicting_flags_are_rejected(flags, message):
    with pytest.raises(UserError, match=message):
        select_training_method(make_task(**flags).cfg)
