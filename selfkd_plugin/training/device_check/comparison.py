"""Comparison of a device's tensors with the reference's."""

from collections.abc import Mapping
from statistics import median

import torch
from torch import Tensor

from .cases import MismatchError

# The largest relative error of a tensor that rounding explains. An all-zero tensor has 1.
TOLERANCES = {"fp32": 0.02, "fp16": 0.15, "amp": 0.15, "bf16": 0.25}
# A tensor is measured against at least this fraction of the median tensor's root mean square,
# because some true gradients, such as that of a key bias, are zero.
RMS_FLOOR = 0.1


def _compute_rms(x: Tensor) -> float:
    return float(x.square().mean().sqrt())


def compare_tensors(
    actual: Mapping[str, Tensor], expected: Mapping[str, Tensor], tolerance: float, context: str
) -> float:
    """Return the largest relative error of any tensor. Raises MismatchError above `tolerance`."""
    if differing_names := actual.keys() ^ expected.keys():
        raise MismatchError(f"{context}: {min(differing_names)} is missing on one side")
    floor = RMS_FLOOR * median(map(_compute_rms, expected.values()))
    errors = {}
    for name, reference in expected.items():
        difference = actual[name].to("cpu", torch.float32) - reference
        errors[name] = _compute_rms(difference) / max(_compute_rms(reference), floor, 1e-12)
        if not errors[name] <= tolerance:  # also NaN
            raise MismatchError(
                f"{context}: {name} has relative error {errors[name]:.2g}, above {tolerance:g}"
            )
    return max(errors.values())
