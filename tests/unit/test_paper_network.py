"""--normalize-residual, --no-projection-bias and --fan-in-init, against the reference."""

from argparse import Namespace
from functools import partial

import pytest
import torch
from fairseq import models
from omegaconf import OmegaConf
from torch.testing import assert_close

import reference
import reference_nat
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
from fake_cuda_graphs import make_graph_runner
from reference import ReferenceSettings
from selfkd_plugin.criterions.hint_nat import HintNATLoss
from selfkd_plugin.criterions.step_context import HintLossConfig
from selfkd_plugin.export.upstream_network import convert_to_upstream_network
from selfkd_plugin.generation.beam_search import BeamGenerator
from selfkd_plugin.losses.self_distillation import SelfKDSettings
from selfkd_plugin.training.gpu_path import _get_model_options

PAPER_NETWORK = {"normalize_residual": True, "no_projection_bias": True, "fan_in_init": True}
TOLERANCE = 5e-5
FIRST_TAG = VOCAB_SIZE - 4
PAIRS = [
    (torch.cat([torch.tensor([FIRST_TAG + language]), source]), target)
    for language, (source, target) in zip((2, 0, 2, 3), make_pairs(), strict=True)
]
VARIANTS = {
    "transformer": {},
    "mhplstm": {"arch": "selfkd_mhplstm"},
    "language-aware": {"language_aware_norm": True, "language_aware_transform": True},
}


def make_perturbed_model(device, **flags):
    """Return the paper's network with random norms and biases, so that no two norms are equal."""
    task = make_task()
    task.prepends_language_tag = True
    task.src_dict.symbols[FIRST_TAG:] = [f"<2{name}>" for name in "abcd"]
    model = make_model(device=device, task=task, **PAPER_NETWORK | flags)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "norm" in name or "bias" in name:
                weight += 0.2 * torch.randn_like(weight)
    return model


def compute_reference(model, settings, normalize_residual=True, **model_config):
    return reference.compute_gradients(
        model.state_dict(),
        PAIRS,
        settings,
        FIRST_TAG,
        heads=2,
        normalize_residual=normalize_residual,
        **model_config,
    )


@pytest.mark.parametrize(
    ("flags", "settings"),
    [
        ({}, {"alpha": 0.0}),
        ({}, {"teacher": "last", "alpha": 0.7, "beta": 0.5}),
        ({"no_projection_bias": False, "share_all_embeddings": True}, {}),
        ({"normalize_residual": False}, {}),
        ({"checkpoint_activations": True}, {}),
        *((flags, {}) for flags in VARIANTS.values()),
    ],
    ids=str,
)
def test_gradients_and_logs_match_the_reference(flags, settings, device):
    model = make_perturbed_model(device, **flags)
    self_kd_settings = None if settings.get("alpha") == 0 else SelfKDSettings(**settings)
    actual, log = compute_gradients(model, [make_batch(PAIRS, device)], self_kd_settings)
    expected, totals = compute_reference(
        model, ReferenceSettings(**settings), flags.get("normalize_residual", True)
    )
    assert compute_max_relative_error(actual, expected) < TOLERANCE
    assert float(log["loss"]) == pytest.approx(totals["loss"], rel=1e-5)
    if self_kd_settings:
        assert float(log["kd_pearson"]) == pytest.approx(totals["pearson"], rel=1e-4)


def test_gradients_differ_from_those_of_pre_norm(device):
    model = make_perturbed_model(device)
    actual, _ = compute_gradients(model, [make_batch(PAIRS, device)], SelfKDSettings())
    pre_norm_gradients, _ = compute_reference(model, ReferenceSettings(), False, pre_norm=True)
    assert compute_max_relative_error(actual, pre_norm_gradients) > 0.1


def test_layerdrop_skips_a_layer_with_its_norms(device):
    model = make_perturbed_model(device, depth=5, encoder_layerdrop=0.3, decoder_layerdrop=0.3)
    torch.manual_seed(3)
    actual, _ = compute_gradients(model, [make_batch(PAIRS, device)], SelfKDSettings())
    executed_layers = {
        f"{stack}_layers": [k + 1 for k in range(5) if f"{stack}.layers.{k}.fc1.bias" in actual]
        for stack in ("encoder", "decoder")
    }
    assert sum(map(len, executed_layers.values())) < 10
    expected, _ = compute_reference(model, ReferenceSettings(), **executed_layers)
    assert compute_max_relative_error(actual, expected) < TOLERANCE


def test_cuda_graph_on_the_varlen_layout_matches_the_reference(device):
    model = make_perturbed_model(device, share_all_embeddings=True)
    runner, (batch, _) = make_graph_runner(model), make_augmented_batch(PAIRS, device, varlen=True)
    actual, _ = compute_gradients(model, [batch], SelfKDSettings(), graph_runner=runner)
    expected, _ = compute_reference(model, ReferenceSettings())
    assert compute_max_relative_error(actual, expected) < 1e-4
    assert len(runner.graphs) == 1


def test_device_check_receives_the_options():
    assert _get_model_options(make_model(**PAPER_NETWORK)).items() >= PAPER_NETWORK.items()


def test_nat_student_and_its_teacher_match_the_reference(device, monkeypatch):
    student = make_perturbed_model(device, arch="hint_nat", share_all_embeddings=True)
    teacher = make_perturbed_model(device, seed=2).eval()
    actual, _ = compute_gradients(
        student,
        [make_batch(PAIRS, device)],
        None,
        hint_config=HintLossConfig(teacher, 0, 1, 0, 0.1, 0.9),
        criterion_class=HintNATLoss,
    )
    reference_class = partial(reference.ReferenceTransformer, normalize_residual=True)
    monkeypatch.setattr(reference_nat, "ReferenceTransformer", reference_class)
    expected, _ = reference_nat.compute_gradients(
        student.state_dict(), teacher.state_dict(), PAIRS, {"hint_alignment": 1}, 2
    )
    assert compute_max_relative_error(actual, expected) < TOLERANCE


def test_half_precision_gradients_are_close_to_fp32(device):
    model, batch = make_perturbed_model(device), make_batch(PAIRS, device)
    expected, _ = compute_gradients(model, [batch], None)
    bf16_gradients, _ = compute_gradients(model, [batch], None, autocast=torch.bfloat16)
    assert_half_precision_close(bf16_gradients, expected, 0.25)
    assert_half_precision_close(compute_gradients(model.half(), [batch], None)[0], expected, 0.1)


@pytest.mark.parametrize("flags", VARIANTS.values(), ids=VARIANTS)
@pytest.mark.parametrize("search", [{}, {"no_repeat_ngram_size": 2}], ids=["plugin", "fairseq"])
def test_beam_search_scores_match_the_reference(flags, search, device):
    model, task = make_perturbed_model(device, **flags).eval(), make_task()
    generator = task.build_generator([model], Namespace(beam=3, max_len_b=5, **search))
    assert isinstance(generator, BeamGenerator) == (not search)
    batch = make_batch(PAIRS, device)
    weights = reference.to_float64(model.state_dict())
    reference_model = reference.ReferenceTransformer(weights, 2, normalize_residual=True)
    for index, nbest in zip(
        batch["id"], task.inference_step(generator, [model], batch), strict=True
    ):
        source, tokens = PAIRS[index][0], nbest[-1]["tokens"].cpu()
        reference_model.language = int(source[0]) - FIRST_TAG
        memory = reference_model.compute_memory(reference_model.run_stack("encoder", source))
        log_probs = reference_model.compute_logits(memory, tokens)[0].log_softmax(1)
        expected = log_probs[range(len(tokens)), tokens].float()
        assert_close(nbest[-1]["positional_scores"].cpu(), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("arch", ["selfkd_transformer", "hint_nat", "ctc_nat", "dag_nat"])
def test_only_norms_and_the_first_ffn_layer_have_a_bias(arch):
    model = make_model(arch, no_projection_bias=True)
    modules = {
        name.split(".")[-2]
        for name in model.state_dict()
        if ".layers." in name and name.endswith(".bias")
    }
    assert {name for name in modules if not name.endswith("layer_norm")} == {"fc1"}


@pytest.mark.parametrize("arch", ["selfkd_transformer", "selfkd_mhplstm"])
@pytest.mark.parametrize("is_tied", [False, True])
def test_fan_in_init_has_the_documented_bounds(arch, is_tied):
    model = make_model(arch, fan_in_init=True, share_all_embeddings=is_tied)
    for name, weight in model.state_dict().items():
        if name.endswith(".bias"):
            assert not weight.any(), name
        elif weight.dim() > 1:
            is_embedding = "embed_tokens" in name or (is_tied and "output_projection" in name)
            bound = (2 / (VOCAB_SIZE + 16)) ** 0.5 if is_embedding else weight.size(1) ** -0.5
            assert 0.95 * bound < weight.abs().max() <= bound, name
            assert float(weight.std()) == pytest.approx(bound / 3**0.5, rel=0.15), name
    assert not model.encoder.embed_tokens.weight[model.encoder.padding_idx].any()


def test_fan_in_init_keeps_pretrained_embeddings(tmp_path):
    path = tmp_path / "embeddings.txt"
    path.write_text("1 16\nw0" + " 3" * 16 + "\n")
    model = make_model(fan_in_init=True, share_all_embeddings=True, encoder_embed_path=str(path))
    weight = model.decoder.output_projection.weight
    assert (weight[4] == 3).all()
    assert weight[5:].abs().max() <= (2 / (VOCAB_SIZE + 16)) ** 0.5


def test_hydra_config_builds_the_same_model_as_flags():
    settings = {"encoder_layers": 1, "decoder_layers": 1, **PAPER_NETWORK}
    inputs, outputs = make_batch(PAIRS)["net_input"], []
    for config in (
        OmegaConf.create({"_name": "selfkd_transformer_tiny", **settings}),
        Namespace(arch="selfkd_transformer_tiny", **settings),
    ):
        torch.manual_seed(1)
        outputs.append(models.build_model(config, make_task()).eval()(**inputs)[0])
    assert torch.equal(*outputs)


@pytest.mark.parametrize(
    "flags",
    [{}, {"no_projection_bias": False, "depth": 1}, {"normalize_residual": False}],
    ids=str,
)
def test_converted_weights_give_the_same_logits_in_fairseqs_transformer(flags, device):
    model, batch = make_perturbed_model(device, **flags).eval(), make_batch(PAIRS, device)
    non_pad_mask = batch["target"] != 1
    expected = model(**batch["net_input"])[0][non_pad_mask]
    convert_to_upstream_network(model)
    upstream_model = make_model(
        "transformer",
        device,
        depth=flags.get("depth", 3),
        layernorm_embedding=flags.get("normalize_residual", True),
    ).eval()
    upstream_model.load_state_dict(model.state_dict())
    for converted_model in model, upstream_model:
        actual = converted_model(**batch["net_input"])[0][non_pad_mask]
        assert_close(actual, expected, atol=1e-5, rtol=1e-4)
