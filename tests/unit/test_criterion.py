"""The criterion's gradients, on the packed layers and on fairseq's, against the reference."""

import pytest
import torch
from fairseq.criterions.label_smoothed_cross_entropy import LabelSmoothedCrossEntropyCriterion

import reference
from factories import (
    ARCHITECTURES,
    compute_gradients,
    compute_max_relative_error,
    make_batch,
    make_model,
    make_pairs,
    make_task,
)
from reference import ReferenceSettings
from selfkd_plugin.criterions.self_distillation import SelfKDCrossEntropy
from selfkd_plugin.errors import UserError
from selfkd_plugin.losses.self_distillation import STATISTIC_NAMES, SelfKDSettings

TOLERANCE = 2e-5
PAIRS = make_pairs()


@pytest.fixture(params=ARCHITECTURES)
def arch(request):
    return request.param


def compute_reference(model, settings=None, **model_config):
    return reference.compute_gradients(
        model.state_dict(), PAIRS, settings or ReferenceSettings(), heads=2, **model_config
    )


@pytest.mark.parametrize("pre_norm", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"alpha": 0.7, "beta": 1.3},
        {"beta": 0.0, "teacher": "last", "adaptation": False},
        {"encoder_layers": (1, 3), "decoder_layers": ()},
        {"encoder_layers": (), "decoder_layers": (2,)},
    ],
    ids=str,
)
def test_gradients_and_logs_match_the_reference(arch, pre_norm, settings, device):
    model = make_model(arch, device, depth=4, pre_norm=pre_norm)
    actual, log = compute_gradients(model, [make_batch(PAIRS, device)], SelfKDSettings(**settings))
    expected, totals = compute_reference(model, ReferenceSettings(**settings), pre_norm=pre_norm)
    assert compute_max_relative_error(actual, expected) < TOLERANCE
    assert float(log["loss"]) == pytest.approx(totals["loss"], rel=1e-5)
    for name in set(STATISTIC_NAMES) - ({"rank"} if settings.get("beta") == 0 else set()):
        assert float(log[f"kd_{name}"]) == pytest.approx(totals[name], rel=1e-4), name


@pytest.mark.parametrize("left_source", [False, True])
@pytest.mark.parametrize("left_target", [False, True])
def test_padding_changes_no_gradient(arch, left_source, left_target, device):
    if arch == "transformer" and left_target:
        pytest.skip("fairseq's layers give NaN for a target padded on the left")
    model = make_model(arch, device, share_all_embeddings=True)
    sides = {"left_pad_source": left_source, "left_pad_target": left_target}
    actual, _ = compute_gradients(
        model, [make_batch(PAIRS, device, pad_to_multiple=16, **sides)], SelfKDSettings()
    )
    assert compute_max_relative_error(actual, compute_reference(model)[0]) < TOLERANCE


def test_micro_batches_sum_to_one_batch(arch, device):
    model = make_model(arch, device)
    actual, _ = compute_gradients(
        model, [make_batch([pair], device) for pair in PAIRS], SelfKDSettings()
    )
    assert compute_max_relative_error(actual, compute_reference(model)[0]) < TOLERANCE


def test_one_layer_stack_has_no_student(arch, device):
    model = make_model(arch, device, encoder_layers=1)
    actual, log = compute_gradients(model, [make_batch(PAIRS, device)], SelfKDSettings())
    assert compute_max_relative_error(actual, compute_reference(model)[0]) < TOLERANCE
    assert log["kd_pairs"] == 2 * sum(len(target) for _, target in PAIRS)


@pytest.mark.parametrize("pre_norm", [False, True])
@pytest.mark.parametrize("seed", [2, 3, 5])
def test_layerdrop_pairs_the_executed_layers(arch, pre_norm, seed, device):
    model = make_model(
        arch, device, depth=5, pre_norm=pre_norm, encoder_layerdrop=0.3, decoder_layerdrop=0.3
    )
    layer_numbers = {"encoder_layers": (1, 3, 4), "decoder_layers": (2, 3, 4)}
    torch.manual_seed(seed)
    actual, _ = compute_gradients(
        model, [make_batch(PAIRS, device)], SelfKDSettings(**layer_numbers)
    )
    executed_layers = {
        f"{stack}_layers": [k + 1 for k in range(5) if f"{stack}.layers.{k}.fc1.bias" in actual]
        for stack in ("encoder", "decoder")
    }
    assert sum(map(len, executed_layers.values())) < 10
    expected, _ = compute_reference(
        model, ReferenceSettings(**layer_numbers), pre_norm=pre_norm, **executed_layers
    )
    assert compute_max_relative_error(actual, expected) < TOLERANCE


@pytest.mark.parametrize(
    ("arch", "flags", "frozen"),
    [
        *((arch, {"checkpoint_activations": True}, ()) for arch in ARCHITECTURES),
        *((arch, {}, ("embed_tokens",)) for arch in ARCHITECTURES),
        *((arch, {}, ("embed_tokens", "encoder.layers.0")) for arch in ARCHITECTURES),
        ("selfkd_transformer", {"checkpoint_activations": True}, ("embed_tokens",)),
        ("selfkd_transformer", {"offload_activations": True}, ()),
    ],
)
def test_checkpointed_and_frozen_modules_match_the_reference(arch, flags, frozen, device):
    model = make_model(arch, device, share_all_embeddings=True, **flags)
    for name, parameter in model.named_parameters():
        parameter.requires_grad = not any(part in name for part in frozen)
    actual, _ = compute_gradients(model, [make_batch(PAIRS, device)], SelfKDSettings())
    parameters = model.state_dict(keep_vars=True)
    expected = {
        name: g for name, g in compute_reference(model)[0].items() if parameters[name].requires_grad
    }
    assert compute_max_relative_error(actual, expected) < TOLERANCE


def test_checkpointing_redraws_the_same_dropout(device):
    results = []
    for checkpointed in False, True:
        rates = {"dropout": 0.3, "attention_dropout": 0.2, "activation_dropout": 0.1}
        model = make_model(device=device, checkpoint_activations=checkpointed, **rates)
        results.append(compute_gradients(model, [make_batch(PAIRS, device)], SelfKDSettings())[0])
    assert compute_max_relative_error(*results) < 1e-6


@pytest.mark.parametrize("adaptation", [True, False])
def test_gradients_scale_with_the_loss_and_are_zero_for_a_dummy_batch(arch, adaptation, device):
    model, batches = make_model(arch, device), [make_batch(PAIRS, device)]
    self_kd_config = SelfKDSettings(adaptation=adaptation)
    unscaled, log = compute_gradients(model, batches, self_kd_config)
    dummy_gradients, dummy_log = compute_gradients(model, batches, self_kd_config, scale=0)
    assert dummy_gradients.keys() == unscaled.keys()
    assert not any(gradient.any() for gradient in dummy_gradients.values())
    assert all(torch.as_tensor(value).isfinite() for value in dummy_log.values())
    for scale in 2**-20, 2**14:
        scaled, scaled_log = compute_gradients(model, batches, self_kd_config, scale=scale)
        assert (
            compute_max_relative_error({name: g / scale for name, g in scaled.items()}, unscaled)
            < 1e-6
        )
        assert float(scaled_log["kd_main"]) == pytest.approx(float(log["kd_main"]))


@pytest.mark.parametrize(
    ("half", "autocast", "tolerance"),
    [(True, None, 0.03), (False, torch.float16, 0.03), (False, torch.bfloat16, 0.1)],
    ids=["fp16", "amp", "bf16"],
)
def test_half_precision_is_close_to_the_reference(arch, half, autocast, tolerance, device):
    model, batches = make_model(arch, device), [make_batch(PAIRS, device)]
    expected = [compute_reference(model, ReferenceSettings(alpha=alpha))[0] for alpha in (1, 0)]
    model = model.half() if half else model
    actual = [
        compute_gradients(model, batches, self_kd_config, 16, autocast)[0]
        for self_kd_config in (SelfKDSettings(), None)
    ]
    (on, off), (expected_on, expected_off) = (
        [torch.cat([gradients[name].flatten() for name in actual[0]]) for gradients in side]
        for side in (actual, expected)
    )
    assert 1e-5 < (on / 16 - expected_on).norm() / expected_on.norm() < tolerance
    # The small contribution of distillation is present too, multiplied by the loss scale.
    kd_contribution = expected_on - expected_off
    assert ((on - off) / 16 - kd_contribution).norm() / kd_contribution.norm() < 4 * tolerance


@pytest.mark.parametrize("adaptation", [True, False])
def test_constant_layer_output_stays_finite_in_fp16(arch, adaptation, device):
    model = make_model(arch, device).half()
    torch.nn.init.zeros_(model.decoder.layers[0].final_layer_norm.weight)
    torch.nn.init.constant_(model.decoder.layers[0].final_layer_norm.bias, 0.3)
    actual, log = compute_gradients(
        model, [make_batch(PAIRS, device)], SelfKDSettings(adaptation=adaptation)
    )
    assert all(torch.as_tensor(x).isfinite().all() for x in (*actual.values(), *log.values()))


def test_same_keys_and_types_are_logged_on_both_sides_of_the_warm_up(arch, device):
    model, batches = make_model(arch, device), [make_batch(PAIRS, device)]
    logs = [
        compute_gradients(model, batches, self_kd_config)[1]
        for self_kd_config in (None, SelfKDSettings())
    ]
    before, after = ([(k, getattr(v, "dtype", type(v))) for k, v in log.items()] for log in logs)
    assert before == after
    assert logs[0]["kd_pairs"] == 0
    assert logs[0]["loss"] == logs[1]["loss"]


@pytest.mark.parametrize("ignore_prefix_size", [0, 2])
def test_logging_output_matches_the_upstream_criterion(ignore_prefix_size, device):
    model, batch = make_model(device=device).eval(), make_batch(make_pairs([(5, 9)] * 40), device)
    upstream_log, plugin_log = (
        criterion_class(make_task(), True, 0.1, ignore_prefix_size, report_accuracy=True)(
            model, batch
        )[2]
        for criterion_class in (LabelSmoothedCrossEntropyCriterion, SelfKDCrossEntropy)
    )
    assert upstream_log["n_correct"] > 0
    for name, value in upstream_log.items():
        assert float(plugin_log[name]) == pytest.approx(float(value), rel=1e-5), name


def test_training_that_bypasses_the_task_raises_user_error():
    with pytest.raises(UserError, match="would train without distillation"):
        SelfKDCrossEntropy(make_task(), False, 0.1)(make_model(), make_batch(PAIRS))
