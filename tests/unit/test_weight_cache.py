"""Generation in bf16 with cached casts of the weights."""

from argparse import Namespace

import pytest
import torch
from torch.testing import assert_close

from factories import make_batch, make_model, make_pairs, make_task
from selfkd_plugin.ops import matmul
from selfkd_plugin.training import weight_cache


@pytest.mark.parametrize("arch", ["selfkd_transformer", "selfkd_mhplstm", "hint_nat", "dag_nat"])
def test_output_equals_plain_autocast_also_after_the_weights_change(arch, device):
    task, batch = make_task(precision="bf16"), make_batch(make_pairs(), device)
    model = make_model(arch, device, depth=2, share_all_embeddings=True).eval()
    generator = task.build_generator([model], Namespace(beam=2, max_len_b=6))
    for seed in 2, 3:
        other = make_model(arch, device, seed, depth=2, share_all_embeddings=True)
        model.load_state_dict(other.state_dict())
        with torch.no_grad(), torch.autocast(device.type, torch.bfloat16):
            expected = generator.generate([model], batch)
        assert_close(task.inference_step(generator, [model], batch), expected, atol=0, rtol=0)
        assert model in weight_cache._cache
        assert {parameter.dtype for parameter in model.parameters()} == {torch.float32}


def test_prepacked_copies_follow_the_weights_and_the_precision(monkeypatch):
    ranges = matmul.get_kernel_ranges()._replace(min_prepacked_size=1)
    monkeypatch.setattr(matmul, "get_kernel_ranges", lambda: ranges)
    task, batch, model = make_task(precision="fp32"), make_batch(make_pairs()), make_model().eval()
    generator = task.build_generator([model], Namespace(beam=2, max_len_b=6))
    make_task(precision="bf16").inference_step(generator, [model], batch)
    for seed in 1, 2:
        if seed > 1:
            model.load_state_dict(make_model(seed=seed).state_dict())
        assert_close(
            task.inference_step(generator, [model], batch),
            generator.generate([model], batch),
            atol=1e-4,
            rtol=1e-4,
        )


def test_validation_during_training_caches_nothing(device):
    task, model = make_task(precision="bf16"), make_model(device=device, depth=1).eval()
    task.training_split = "train"
    generator = task.build_generator([model], Namespace(beam=1, max_len_b=3))
    assert task.inference_step(generator, [model], make_batch(make_pairs(), device))
    assert model not in weight_cache._cache


def test_nested_context_keeps_the_outer_copies(device):
    task, model = make_task(precision="bf16"), make_model(device=device, depth=1).eval()
    layer = model.encoder.layers[0].fc1
    with task.use_inference_settings([model]):
        weight = layer.weight
        with task.use_inference_settings([model]):
            assert layer.weight is weight
        assert layer.weight is weight and weight.dtype == torch.bfloat16
    assert layer.weight.dtype == torch.float32
