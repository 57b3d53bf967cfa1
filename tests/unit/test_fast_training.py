"""The optimiser, the batches and the choice of precision, dataset against fairseq's."""

import copy
from argparse import Namespace

import pytest
import torch
from fairseq.optim.adam import Adam, FairseqAdam
from fairseq.tasks.translation import load_langpair_dataset
from torch.testing import assert_close

from factories import make_task
from selfkd_plugin.data.batched_dataset import BatchedLanguagePairDataset, maybe_use_batched_dataset
from selfkd_plugin.optim.fused_adam import FusedAdam, install_fused_adam
from selfkd_plugin.training import precision


def make_adam(parameters, **flags):
    settings = {"adam_betas": "(0.9, 0.98)", "adam_eps": 1e-3, "weight_decay": 0.1, "lr": [0.01]}
    cfg = Namespace(**settings, **{"use_old_adam": False, "fp16_adam_stats": False, **flags})
    return FairseqAdam(cfg, parameters)


@pytest.mark.parametrize("max_norm", [0, 0.01])
def test_fused_adam_matches_upstream_weights_and_state(max_norm, device):
    initial_params = [
        torch.nn.Parameter(torch.randn(shape, device=device)) for shape in ((5, 7), 3, 40)
    ]
    upstream, fused = (
        make_adam(copy.deepcopy(initial_params), use_old_adam=True),
        make_adam(copy.deepcopy(initial_params)),
    )
    for step in range(12):
        if step == 2:  # installed on a run with existing state
            install_fused_adam(upstream), install_fused_adam(fused)
        for k, pair in enumerate(zip(upstream.params, fused.params, strict=True)):
            gradient = torch.randn_like(pair[0]) * 10.0**-k
            for parameter in pair:  # LayerDrop leaves some without a gradient
                parameter.grad = None if (step + k) % 4 == 0 else gradient.clone()
        assert_close(fused.clip_grad_norm(max_norm), upstream.clip_grad_norm(max_norm))
        upstream.step(), fused.step()
    assert (type(upstream.optimizer), type(fused.optimizer)) == (Adam, FusedAdam)
    assert_close(list(fused.params), list(upstream.params), atol=1e-6, rtol=0)
    assert_close(fused.state_dict(), upstream.state_dict(), atol=1e-6, rtol=1e-5)


@pytest.mark.parametrize("left_source", [False, True])
@pytest.mark.parametrize("left_target", [False, True])
def test_batches_match_upstream(data_dir, left_source, left_target):
    dictionary = make_task().load_dictionary(str(data_dir / "dict.src.txt"))
    sides = "src", dictionary, "tgt", dictionary
    upstream = load_langpair_dataset(
        str(data_dir), "train", *sides, False, None, 1, left_source, left_target, 99, 99
    )
    batched = maybe_use_batched_dataset(upstream)
    assert type(batched) is BatchedLanguagePairDataset
    batches = [[3], [5, 0, 9], list(range(24)), []]
    loaders = (
        torch.utils.data.DataLoader(dataset, batch_sampler=batches, collate_fn=dataset.collater)
        for dataset in (batched, upstream)
    )
    assert_close(*map(list, loaders), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("flags", "native", "expected"),
    [
        ({"precision": "auto"}, True, torch.bfloat16),
        ({"precision": "auto"}, False, torch.float32),
        ({"precision": "auto", "amp": True}, True, torch.float32),
        ({"precision": "auto", "fp16": True}, True, torch.float32),
        ({"precision": "fp32"}, True, torch.float32),
        ({"precision": "bf16"}, False, torch.bfloat16),
    ],
)
def test_precision_follows_the_hardware_and_defers_to_fairseq_flags(
    flags, native, expected, device, monkeypatch
):
    monkeypatch.setattr(precision, "has_fast_bf16", lambda device: native)
    layer = torch.nn.Linear(2, 2, device=device)
    with precision.get_autocast_context(make_task(**flags).cfg, layer):
        assert layer(torch.ones(2, device=device)).dtype == expected
    assert layer.weight.dtype == torch.float32
