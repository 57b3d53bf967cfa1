"""Muon, against its equations in float64 and against torch's."""

import pytest
import torch

from factories import compute_max_relative_error
from selfkd_plugin.optim import muon

SHAPES = (24, 16), (16, 24), (16, 16), (24, 16)
SETTINGS = {"lr": 0.01, "weight_decay": 0.5}


def compute_weight_updates(make_step_fn, device, dtype=torch.float32):
    """Return what three steps add to each matrix. The last has no gradient in step 2."""
    torch.manual_seed(1)
    initial_weights = [torch.randn(shape) / 10 for shape in SHAPES]
    params = [torch.nn.Parameter(x.to(device, dtype, copy=True)) for x in initial_weights]
    step = make_step_fn(params)
    for step_index in range(3):
        for p in params:
            p.grad = torch.randn(p.shape).to(p)
        params[-1].grad = None if step_index == 1 else params[-1].grad
        step()
    return dict(
        enumerate(p.detach().cpu() - x for p, x in zip(params, initial_weights, strict=True))
    )


def make_plugin_step(params):
    groups = {"params": params, "momentum": 0.95}, {"params": []}
    return muon.MuonWithAdam(groups, **SETTINGS).step


def make_svd_step(params):
    momentum_buffers = {p: torch.zeros_like(p) for p in params}

    @torch.no_grad()
    def step():
        for p in (p for p in params if p.grad is not None):
            momentum_buffers[p] = 0.95 * momentum_buffers[p] + 0.05 * p.grad
            u, s, v = torch.linalg.svd(
                0.95 * momentum_buffers[p] + 0.05 * p.grad, full_matrices=False
            )
            s = s / s.norm()
            for _ in range(5):
                s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
            p -= 0.01 * (0.5 * p + 0.2 * max(p.shape) ** 0.5 * (u * s) @ v)

    return step


def test_steps_match_the_equations(device, monkeypatch):
    monkeypatch.setattr(muon, "has_native_bf16", lambda device: False)
    expected = compute_weight_updates(make_svd_step, "cpu", torch.float64)
    assert (
        compute_max_relative_error(compute_weight_updates(make_plugin_step, device), expected)
        < 1e-4
    )


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="torch has it from 2.9")
def test_steps_match_torch_within_bf16_precision(device):
    def make_torch_step(params):
        return torch.optim.Muon(params, adjust_lr_fn="match_rms_adamw", **SETTINGS).step

    expected = compute_weight_updates(make_torch_step, device)
    assert (
        compute_max_relative_error(compute_weight_updates(make_plugin_step, device), expected) < 0.1
    )
