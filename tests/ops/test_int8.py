"""The int8 kernels of every C++ build against their references, on widths that fit no vector."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pgmwn_fast.ops import extension
from pgmwn_fast.ops._encoder import int8

shapes = given(st.integers(1, 40), st.integers(2, 130), st.integers(2, 130))


@pytest.fixture(autouse=True, params=extension.runnable_cpu_builds())
def build(request, monkeypatch):
    monkeypatch.setattr(extension, "cpu", extension.runnable_cpu_builds()[request.param])
    with torch.no_grad():
        yield


def layer_and_inputs(rows, depth, columns):
    """The rows' sizes differ by orders of magnitude, so one scale for all would not do."""
    torch.manual_seed(0)
    return torch.nn.Linear(depth, columns), torch.randn(rows, depth) * torch.logspace(-2, 1, rows)[:, None]


def product_of(layer, inputs):
    return int8.Int8Linear.of(layer.weight, layer.bias)(int8.quantize(inputs))


def assert_same_rows(found, expected):
    torch.testing.assert_close(found.scales, expected.scales, rtol=1e-4, atol=1e-8)
    differences = (found.values.int() - expected.values.int()) * expected.scales[:, None]
    assert (differences.abs() <= expected.scales[:, None] + 1e-6).all()  # a half may round either way
    assert (differences.abs() > 1e-6).sum() <= 1 + differences.numel() // 100


@shapes
def test_a_layer_is_near_float32_in_every_row(rows, depth, columns):
    layer, inputs = layer_and_inputs(rows, depth, columns)
    assert_same_rows(int8.quantize(inputs), int8.quantize(inputs, fused=False))
    product = product_of(layer, inputs)
    found = int8.dequantize(product)
    torch.testing.assert_close(found, int8.dequantize(product, fused=False))
    assert ((found - layer(inputs)).abs().amax(1) < 0.03 * inputs.abs().amax(1) + 1e-6).all()


@shapes
def test_gelu(rows, depth, columns):
    product = product_of(*layer_and_inputs(rows, depth, columns))
    assert_same_rows(int8.gelu_quantize(product), int8.gelu_quantize(product, fused=False))


@shapes
def test_residual_and_norm(rows, depth, columns):
    product, norm = product_of(*layer_and_inputs(rows, depth, columns)), torch.nn.LayerNorm(columns, eps=0.1)
    norm.weight.normal_(), norm.bias.normal_()
    residual = torch.randn(rows, columns)
    ours, expected = (int8.add_norm_quantize(product, residual, norm, fused) for fused in (True, False))
    torch.testing.assert_close(ours[0], expected[0], rtol=1e-4, atol=1e-5)
    assert_same_rows(ours[1], expected[1])


def test_a_row_of_zeros_stays_zero_and_one_that_is_not_finite_stays_so():
    values, scales = int8.quantize(torch.tensor([[0, 0, 0], [1, torch.nan, 2], [1, -torch.inf, 2]]))
    assert values[0].tolist() == [0, 0, 0] and scales.isfinite().tolist() == [True, False, False]
