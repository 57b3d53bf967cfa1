"""R-Drop, and the swapping of source and target."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import reference
import reference_kd
from factories import (
    compute_gradients,
    compute_max_relative_error,
    make_augmented_batch,
    make_augmenter,
    make_batch,
    make_model,
    make_pairs,
)
from selfkd_plugin.data.collation import add_layouts
from selfkd_plugin.losses.cross_entropy import fused_linear_cross_entropy
from selfkd_plugin.losses.self_distillation import SelfKDSettings

PAIRS = make_pairs(np.random.default_rng(0).integers(1, 12, (200, 2)).tolist())


def split_sentences(side):
    return [tuple(tokens) for tokens in np.split(side.tokens, side.offsets[1:])]


@pytest.mark.parametrize("chunk", [2, 7, None])
@pytest.mark.parametrize(
    ("dtype", "feature_scale", "tolerance"),
    [(None, 1, 1e-5), (None, 30, 1e-4), (torch.bfloat16, 1, 3e-2)],
)
def test_rdrop_loss_and_gradient_match_the_reference(
    chunk, dtype, feature_scale, tolerance, device
):
    inputs, target = (
        (torch.randn(30, 8) * feature_scale, torch.randn(50, 8) / 2),
        torch.randint(50, (15,)),
    )
    actual_inputs = [x.clone().to(device).requires_grad_() for x in inputs]
    with torch.autocast(device.type, dtype, enabled=dtype is not None):
        actual = fused_linear_cross_entropy(
            *actual_inputs,
            target.repeat(2).to(device),
            0.1,
            rdrop_weight=5,
            chunk_size=chunk,
            loss_scale=8,
        )
    actual.loss.backward()

    fp64_inputs = [x.double().requires_grad_() for x in inputs]
    first, second = (fp64_inputs[0] @ fp64_inputs[1].T).chunk(2)
    cross_entropies = [
        reference.label_smoothed_loss(logits, target, 0.1) for logits in (first, second)
    ]
    symmetric_kl = reference_kd.compute_kl_divergence(
        first, second
    ) + reference_kd.compute_kl_divergence(second, first)
    (loss := sum(cross_entropies) + 2.5 * symmetric_kl.sum()).backward()
    assert actual.loss.item() == pytest.approx(loss.item(), rel=tolerance)
    assert actual.smoothed_loss.item() == pytest.approx(cross_entropies[0].item(), rel=tolerance)
    assert actual.num_tokens == 15
    for actual_input, fp64_input in zip(actual_inputs, fp64_inputs, strict=True):
        assert (
            compute_max_relative_error({"": actual_input.grad.cpu()}, {"": fp64_input.grad})
            < tolerance
        )


def test_identical_passes_double_the_self_distillation_gradient(device):
    model, pairs = make_model(device=device), make_pairs()
    batch, _ = make_augmented_batch(pairs, device, consistency_weight=5)
    actual, log = compute_gradients(model, [batch], SelfKDSettings(), rdrop_weight=5)
    expected, totals = reference.compute_gradients(
        model.state_dict(), pairs, reference.ReferenceSettings(), heads=2
    )
    assert (
        compute_max_relative_error({name: grad / 2 for name, grad in actual.items()}, expected)
        < 2e-5
    )
    assert float(log["loss"]) == pytest.approx(totals["loss"], rel=1e-5)
    assert (log["nsentences"], log["ntokens"]) == (4, 14)


@pytest.mark.parametrize("left_pad", [False, True])
def test_unaugmented_batch_equals_the_fairseq_batch(left_pad):
    padding = {"left_pad_source": left_pad, "left_pad_target": not left_pad}
    augmenter, upstream_batch = make_augmenter(**padding), make_batch(PAIRS, **padding)
    actual = augmenter.collate(
        augmenter.make_pairs(upstream_batch, 0, duplicate=False), varlen=False
    )
    upstream_batch = add_layouts(upstream_batch, pad=1)
    del upstream_batch["id"]
    assert_close(actual, upstream_batch)


def test_half_of_the_pairs_are_swapped_until_both_directions_updates():
    augmenter = make_augmenter((11, 6), both_directions_updates=5)
    pairs = [pair for pair in PAIRS if 1 < len(pair[1]) <= 6]
    original = [tuple(tuple(side.tolist()) for side in pair) for pair in pairs]
    for update_num, swap_rate in (4, 0.5), (5, 0):
        (batch,) = augmenter.make_pairs(make_batch(pairs), update_num, duplicate=False)
        actual = list(
            zip(split_sentences(batch.source), split_sentences(batch.target), strict=True)
        )
        swapped = [pair for pair in actual if pair not in original]
        assert sorted(pair[::-1] if pair in swapped else pair for pair in actual) == sorted(
            original
        )
        assert len(swapped) / sum(len(source) <= 6 for source, _ in original) == pytest.approx(
            swap_rate, abs=0.15
        )
        assert batch.target.lengths.max() <= 6
