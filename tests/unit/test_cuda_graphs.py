"""The CUDA graph path against the reference and the eager path. A CPU uses fake graphs."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import fake_cuda_graphs
import reference
from factories import (
    assert_half_precision_close,
    compute_gradients,
    compute_max_relative_error,
    make_augmented_batch,
    make_model,
    make_pairs,
)
from fake_cuda_graphs import make_graph_runner
from selfkd_plugin.criterions.kd_objective import KD_LOSSES, KDObjective
from selfkd_plugin.data.packing import PackedPair, PackedSequences, pack_static_batch
from selfkd_plugin.losses.self_distillation import SelfKDSettings
from selfkd_plugin.ops.varlen_attention import varlen_attention

# The first two have one shape. In the third, a target sentence is longer than all source rows.
BATCHES = [
    make_pairs(),
    make_pairs([(9, 2), (3, 3), (4, 12)], seed=1),
    make_pairs([(70, 520), (2, 1)], seed=2),
]


@pytest.fixture
def gpu(device):
    if device.type != "cuda":
        pytest.skip("needs --device cuda")
    return device


@pytest.mark.parametrize("adaptation", [True, False])
def test_each_batch_matches_the_reference_at_the_current_weights(adaptation, device):
    model = make_model(device=device, share_all_embeddings=True, pre_norm=adaptation)
    runner = make_graph_runner(model)
    for pairs in *BATCHES, BATCHES[0]:
        batch, _ = make_augmented_batch(pairs, device, varlen=True)
        actual, log = compute_gradients(
            model, [batch], SelfKDSettings(adaptation=adaptation), graph_runner=runner
        )
        settings = reference.ReferenceSettings(adaptation=adaptation)
        expected, totals = reference.compute_gradients(
            model.state_dict(), pairs, settings, heads=2, pre_norm=adaptation
        )
        assert compute_max_relative_error(actual, expected) < 1e-4
        for name, total in totals.items():
            logged = log["loss" if name == "loss" else f"kd_{name}"]
            assert float(logged) == pytest.approx(total, rel=1e-3)
        with torch.no_grad():
            for p in model.parameters():
                p.mul_(1.05)
    assert len(runner.graphs) == 2


def test_one_graph_serves_any_loss_scale_a_dummy_batch_and_accumulation(device):
    model = make_model(device=device)
    model.encoder.embed_tokens.requires_grad_(False)
    runner = make_graph_runner(model)
    batches = [make_augmented_batch(pairs, device, varlen=True)[0] for pairs in BATCHES[:2]]
    expected, _ = compute_gradients(
        model, [make_augmented_batch(BATCHES[0] + BATCHES[1], device)[0]], SelfKDSettings()
    )
    for scale in 1.0, 128.0:
        actual, _ = compute_gradients(model, batches, SelfKDSettings(), scale, graph_runner=runner)
        assert (
            compute_max_relative_error({name: g / scale for name, g in actual.items()}, expected)
            < 1e-4
        )
    dummy_gradients, _ = compute_gradients(
        model, batches, SelfKDSettings(), 0.0, graph_runner=runner
    )
    assert dummy_gradients.keys() == expected.keys()
    assert not any(g.any() for g in dummy_gradients.values())
    assert len(runner.graphs) == 1


def run_graph_and_eager(
    model, device, flags=None, compile_layers=False, batches=BATCHES[:2], **step
):
    runner = make_graph_runner(model, compile_layers, step.get("autocast"))
    for pairs in batches:
        results = []
        for varlen in True, False:
            torch.manual_seed(3)
            batch, _ = make_augmented_batch(pairs, device, varlen, **flags or {})
            results.append(
                compute_gradients(model, [batch], SelfKDSettings(), graph_runner=runner, **step)
            )
        yield results
    assert runner.capturer.compile_layers == compile_layers


@pytest.mark.parametrize("name", [*KD_LOSSES, "ensemble", "consistency"])
def test_other_losses_match_the_eager_path(name, device):
    if name == "consistency":
        step = {"rdrop_weight": 3.0, "flags": {"consistency_weight": 3, "distinct_passes": True}}
    elif name == "ensemble":
        teachers = [make_model(device=device, seed=2, depth=depth).eval() for depth in (1, 2)]
        step = {"kd_objective": KDObjective(KD_LOSSES["word"], tuple(teachers))}
    else:
        teacher = make_model(device=device, seed=2, depth=2).eval().requires_grad_(False)
        step = {"kd_objective": KDObjective(KD_LOSSES[name], (teacher,))}
    for (actual, log), (expected, expected_log) in run_graph_and_eager(
        make_model(device=device), device, **step
    ):
        assert compute_max_relative_error(actual, expected) < 1e-4
        assert_close(log, expected_log, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("half", [False, True])
def test_half_precision_is_near_the_eager_path(half, device):
    model = make_model(device=device).to(torch.float16 if half else torch.float32)
    step = {"autocast": None if half else torch.bfloat16}
    for (actual, _), (expected, _) in run_graph_and_eager(model, device, **step):
        assert_half_precision_close(actual, expected, 0.05 if half else 0.2)


@pytest.mark.parametrize("consistency", [0, 3])
def test_compiled_step_matches_the_eager_step(consistency, gpu):
    flags = {"consistency_weight": 3, "distinct_passes": True} if consistency else {}
    settings = {"batches": BATCHES, "rdrop_weight": consistency}
    for results in run_graph_and_eager(
        make_model(device=gpu), gpu, flags, compile_layers=True, **settings
    ):
        (actual, log), (expected, expected_log) = results
        assert compute_max_relative_error(actual, expected) < 1e-4
        assert_close(log, expected_log, rtol=1e-3, atol=1e-4)


def test_dropout_follows_the_seed_whether_or_not_the_graph_is_new(device):
    model = make_model(device=device, dropout=0.3)
    runner, results = make_graph_runner(model), []
    for seed in 1, 2, 1:
        torch.manual_seed(seed)
        batch, _ = make_augmented_batch(BATCHES[0], device, varlen=True)
        results.append(compute_gradients(model, [batch], SelfKDSettings(), graph_runner=runner)[0])
    assert compute_max_relative_error(results[0], results[2]) < 1e-5
    assert compute_max_relative_error(results[0], results[1]) > 0.05


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("causal", [False, True])
def test_kernel_attends_within_sentences(dtype, causal, gpu):
    queries = torch.tensor([0, 5, 6, 106, 130, 130, 130], dtype=torch.int32, device=gpu)
    keys = queries if causal else queries.new_tensor([0, 1, 80, 90, 150, 150, 150])
    q, k, v, g = (
        torch.randn(1, int(starts[-1]), 4, 32, device=gpu, dtype=dtype, requires_grad=True)
        for starts in (queries, keys, keys, queries)
    )
    tolerance = 1e-4 if dtype.itemsize > 2 else 0.05
    actual = varlen_attention(q, k, v, queries, keys, 128, 0.0, causal)
    expected = fake_cuda_graphs.reference_varlen_attention(q, k, v, queries, keys, causal)
    both = ((x, *torch.autograd.grad(x, (q, k, v), g)) for x in (actual, expected))
    assert_close(*both, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("sentence_count", [1, 30, 3000])
def test_static_batch_padding_is_bounded_and_fits_the_shape(sentence_count):
    rng = np.random.default_rng(sentence_count)
    for _ in range(20):
        lengths = rng.integers(1, rng.integers(2, 90), (2, sentence_count))
        source, target = (PackedSequences(np.full(n.sum(), 5), n) for n in lengths)
        shape, numbers = pack_static_batch([PackedPair(source, target)], pad=1)
        inputs = shape.unpack_inputs(numbers, 1, (1024, 1024))
        for layout, side_lengths in zip(
            (inputs.source_layout, inputs.target_layout), lengths, strict=True
        ):
            actual, rows = layout.cu_seqlens.diff(), len(layout.valid_token_mask)
            assert actual[:sentence_count].tolist() == side_lengths.tolist()
            assert actual.max() <= shape.max_seqlen and actual.sum() == rows
            assert (
                layout.valid_token_mask.sum()
                == side_lengths.sum()
                > rows - 530 - lengths.sum(1).max() / 15
            )
        assert (inputs.target_layout.cu_seqlens.diff() > 0).equal(
            inputs.source_layout.cu_seqlens.diff() > 0
        )
