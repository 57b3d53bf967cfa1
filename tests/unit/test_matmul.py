"""The fp32 products that go through oneDNN, on any CPU whose torch has it."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from selfkd_plugin.ops import matmul

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.fixture(autouse=True)
def force_onednn(monkeypatch):
    monkeypatch.setattr(matmul, "has_fast_onednn_fp32", lambda: True)
    monkeypatch.setattr(matmul, "MIN_ONEDNN_FLOPS", 1)
    ranges = matmul.KernelRanges(range(2, 17), range(1, 65), 2**18)
    monkeypatch.setattr(matmul, "get_kernel_ranges", lambda: ranges)


@pytest.mark.parametrize(("in_features", "out_features"), [(24, 40), (40, 24), (1, 24), (24, 1)])
@pytest.mark.parametrize("with_bias", [False, True])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_linear_and_its_gradients_match_float64(
    in_features, out_features, with_bias, is_transposed
):
    shapes = [(37, in_features), (out_features, in_features), (out_features,)][: 2 + with_bias]
    inputs = [
        torch.randn(shape[::-1]).t() if is_transposed else torch.randn(shape) for shape in shapes
    ]
    references = [x.double().requires_grad_() for x in inputs]
    output = matmul.linear(*(x.requires_grad_() for x in inputs))
    assert "OneDNN" in type(output.grad_fn).__name__
    expected = F.linear(*references)
    # The gradient of a plain sum is an expanded scalar, with strides of 0.
    for reduce in torch.sum, lambda y: y.relu_().square().sum():
        actual_grads = torch.autograd.grad(reduce(output), inputs, retain_graph=True)
        expected_grads = torch.autograd.grad(reduce(expected), references, retain_graph=True)
        actual = [x.double() for x in (output, *actual_grads)]
        assert_close(actual, [expected, *expected_grads], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_prepacked_weight_serves_any_row_count(dtype, monkeypatch):
    instruction_set = "avx2" if dtype == torch.float32 else "avx512f"
    if not matmul.has_onednn(instruction_set):
        pytest.skip(f"needs {instruction_set}")
    monkeypatch.setattr(matmul, "has_native_bf16", lambda device: True)  # AVX-512 emulates it
    weight, bias = (torch.randn(shape, requires_grad=True) for shape in ((4100, 128), (4100,)))
    weight, bias = (matmul.make_inference_weight(x, dtype) for x in (weight, bias))
    assert weight.prepacked is None
    tolerance = 1e-4 if dtype == torch.float32 else 2e-2
    for row_count in 1, 2, 5, 64, 65:
        x = torch.randn(row_count, 128).to(dtype).float()
        with torch.no_grad(), torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
            output = matmul.linear(x, weight, bias)
        expected = F.linear(x.double(), weight.double(), bias.double())
        assert_close(output, expected.to(dtype), rtol=tolerance, atol=tolerance)
    assert weight.prepacked.is_mkldnn


def test_strided_bias_is_read_correctly():
    inputs = torch.randn(37, 24), torch.randn(40, 24), torch.randn(80)[::2]
    assert_close(matmul.linear(*inputs), F.linear(*inputs), rtol=1e-4, atol=1e-4)


def test_weight_gradient_is_accumulated():
    grad_weight, grad_output, x = torch.randn(40, 24), torch.randn(37, 40), torch.randn(37, 24)
    expected = grad_weight.double() + grad_output.double().T @ x.double()
    matmul.accumulate_weight_grad(grad_weight, grad_output, x)
    assert_close(grad_weight, expected.float(), rtol=1e-4, atol=1e-4)


def test_autocast_keeps_its_dtype():
    with torch.autocast("cpu", torch.bfloat16):
        assert matmul.linear(torch.randn(37, 8), torch.randn(4, 8)).dtype == torch.bfloat16
