"""The comparison on which the gradient tests rely must itself detect errors."""

import pytest
import torch

from factories import (
    compute_gradients,
    compute_max_relative_error,
    make_batch,
    make_model,
    make_pairs,
)


@pytest.mark.parametrize("arch", ["selfkd_transformer", "selfkd_mhplstm"])
def test_any_all_zero_gradient_has_an_error_of_one(arch):
    """Every tolerance in use is below 1."""
    expected, _ = compute_gradients(make_model(arch, depth=1), [make_batch(make_pairs())], None)
    names = [name for name in expected if not name.endswith("k_proj.bias")]
    assert len(names) > 30
    for name in names:
        actual = {**expected, name: torch.zeros_like(expected[name])}
        assert compute_max_relative_error(actual, expected) == 1, name


def test_small_tensor_is_measured_on_its_own_scale():
    expected = {"large": torch.tensor([1e6]), "small": torch.tensor([2e-6, 0])}
    actual = {**expected, "small": torch.tensor([2e-6, 1e-6])}
    assert compute_max_relative_error(actual, expected) == pytest.approx(0.5)


@pytest.mark.parametrize(("name", "value"), [("attn.k_proj.bias", 1e-17), ("unused", 0.0)])
def test_true_zero_is_measured_on_the_largest_scale(name, value):
    expected = {"weight": torch.tensor([4.0]), name: torch.tensor([value])}
    actual = {**expected, name: torch.tensor([1.0])}
    assert compute_max_relative_error(actual, expected) == pytest.approx(0.25)


def test_nan_fails_every_tolerance():
    expected = {"first": torch.ones(1), "second": torch.ones(1)}
    actual = {**expected, "second": torch.tensor([torch.nan])}
    assert not compute_max_relative_error(actual, expected) < torch.inf


@pytest.mark.parametrize(("actual", "expected"), [("a", "ab"), ("ab", "a"), ("", "")])
def test_unequal_or_empty_key_sets_are_rejected(actual, expected):
    with pytest.raises(AssertionError):
        compute_max_relative_error(*(dict.fromkeys(x, torch.ones(1)) for x in (actual, expected)))
