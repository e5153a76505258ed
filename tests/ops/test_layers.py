"""The encoder's C++ and Triton kernels against stock torch in float64, on shapes that fit no vector width."""

from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.cuda_path import cuda_path_on_cpu
from pgmwn_fast.ops import extension
from pgmwn_fast.ops._encoder import layers
from pgmwn_fast.ops._encoder.attention import PackedAttention, distances
from pgmwn_fast.ops._encoder.dropout import draw_noise, dropped
from pgmwn_fast.ops._encoder.products import few_rows_product, in_panels
from pgmwn_fast.ops._encoder.sums import row_dots, sample_sums
from pgmwn_fast.ops.dispatch import has_layer_kernels
from tests.conftest import INTERPRETING

TOLERANCES = {torch.float64: 1e-11, torch.float32: 2e-5, torch.bfloat16: 3e-2, torch.float16: 4e-3}
# The interpreter multiplies bfloat16 wrongly, and the C++ kernels take no float16.
dtypes = st.sampled_from([torch.float64, torch.float32, torch.float16 if INTERPRETING else torch.bfloat16])
title_lengths = st.lists(st.integers(1, 70), min_size=1, max_size=5)
rates = st.sampled_from([0.0, 0.25])


@pytest.fixture(autouse=True)
def on_device(each_device):
    with cuda_path_on_cpu() if INTERPRETING else nullcontext(), each_device:
        if not has_layer_kernels(torch.zeros(1)):
            pytest.skip("the layer kernels cannot run here")
        yield


def inputs(dtype, *shapes):
    torch.manual_seed(0)
    return [torch.randn(shape).to(dtype) for shape in shapes]


def assert_same(dtype, ours, expected, tensors):
    """In value and in every gradient. `expected` runs in float64."""
    results = []
    for function, leaves in ((ours, tensors), (expected, [tensor.double() for tensor in tensors])):
        leaves = [leaf.clone().requires_grad_() for leaf in leaves]
        torch.manual_seed(1)
        value = function(*leaves)
        upstream = torch.arange(value.numel()).sin().bfloat16().view_as(value).to(value.dtype)
        results.append([value, *torch.autograd.grad(value, leaves, upstream)])
    for found, wanted in zip(*results, strict=True):
        assert (found - wanted).abs().max() <= TOLERANCES[dtype] * (1 + wanted.abs().max())


@given(dtypes, title_lengths, st.integers(1, 3), st.sampled_from([1, 7, 32, 40, 64]))
def test_attention_is_that_of_each_title_alone(dtype, lengths, heads, size):
    positions = torch.cat([torch.arange(length) for length in lengths])[None]

    def title_by_title(qkv):
        parts = (part.view(len(part), 3, heads, size).permute(1, 2, 0, 3) for part in qkv.split(lengths))
        return torch.cat([F.scaled_dot_product_attention(*part).transpose(0, 1).flatten(1) for part in parts])

    ours = PackedAttention(positions, dtype, 0.0, fused=True)
    assert_same(
        dtype, lambda qkv: ours(qkv, heads), title_by_title, inputs(dtype, (sum(lengths), 3 * heads * size))
    )


@given(dtypes, title_lengths)
def test_attention_drops_what_its_reference_drops(dtype, lengths):
    positions = torch.cat([torch.arange(length) for length in lengths])[None]

    def attention(fused):
        return lambda qkv: PackedAttention(positions, qkv.dtype, 0.25, fused)(qkv, 2)

    assert_same(dtype, attention(True), attention(False), inputs(dtype, (sum(lengths), 3 * 2 * 24)))


@pytest.mark.skipif(INTERPRETING, reason="only the C++ kernel takes a distance bias")
@given(dtypes, title_lengths, rates)
def test_attention_adds_a_distance_bias_as_its_reference_does(dtype, lengths, rate):
    positions, apart = torch.cat([torch.arange(length) for length in lengths])[None], distances(None)
    bias = torch.stack([apart.sin(), torch.where(apart.abs() > 3, -torch.inf, 0)])

    def attention(fused):
        return lambda qkv: PackedAttention(positions, qkv.dtype, rate, fused)(qkv, 2, bias)

    assert_same(dtype, attention(True), attention(False), inputs(dtype, (sum(lengths), 3 * 2 * 24)))


@given(dtypes, st.integers(1, 90), st.integers(3, 200), rates)
def test_dropout_residual_and_norm(dtype, rows, width, rate):
    gains = inputs(torch.promote_types(dtype, torch.float32), (2, width))[0]
    noise = draw_noise((rows, width), rate, torch.get_default_device())
    assert_same(
        dtype,
        lambda branch, residual, *affine: layers.add_norm(branch, residual, noise, *affine, 0.1, fused=True)[
            0
        ],
        lambda branch, residual, *affine: F.layer_norm(
            dropped(branch, noise) + residual, [width], *affine, 0.1
        ),
        [*inputs(dtype, (rows, width), (rows, width)), *gains],
    )


@given(dtypes, st.integers(1, 5000), st.sampled_from([0.01, 1.0, 30.0]))
def test_gelu(dtype, size, spread):
    assert_same(
        dtype, lambda values: layers.gelu(values, fused=True), F.gelu, [spread * inputs(dtype, size)[0]]
    )


@pytest.mark.skipif(INTERPRETING, reason="for the C++ kernel")
def test_gelu_for_prediction_is_within_the_rounding_of_bfloat16():
    values = torch.linspace(-20, 20, 4001).bfloat16()
    expected = F.gelu(values.double())
    assert (
        (layers.gelu(values, fused=True) - expected).abs()
        <= 2**-8 * expected.abs() + 5e-5 * values.abs().clamp_min(5)
    ).all()


@given(dtypes, st.integers(1, 200), st.integers(1, 150), st.integers(1, 150))
def test_linear(dtype, rows, width, outputs):
    affine = inputs(torch.promote_types(dtype, torch.float32), (outputs, width), outputs)
    assert_same(
        dtype,
        lambda *tensors: layers.linear(*tensors, fused=True)[0],
        F.linear,
        [*inputs(dtype, (rows, width)), *affine],
    )


@given(dtypes, st.integers(1, 300), st.integers(1, 100), st.integers(1, 9))
def test_the_tapes_sums(dtype, rows, width, samples):
    left, right = inputs(dtype, (rows, width), (rows, width))
    owner = torch.randint(samples + 1, (rows,))  # the last is the filler's
    sums = torch.zeros(samples + 1, width).double().index_add_(0, owner, left.double())[:-1]
    close = {"atol": 1e-4, "rtol": 1e-5, "check_dtype": False}
    torch.testing.assert_close(sample_sums(left, owner, samples, fused=True), sums, **close)
    torch.testing.assert_close(row_dots(left, right, 0, fused=True), (left.double() * right).sum(1), **close)


def test_dropout_keeps_the_mean():
    torch.manual_seed(0)
    kept = dropped(torch.ones(200_000), draw_noise((200_000,), 0.1, torch.get_default_device()))
    assert abs((kept == 0).float().mean() - 0.1) < 0.005 and abs(kept.mean() - 1) < 0.005


@pytest.mark.parametrize("build", extension.runnable_cpu_builds())
@given(st.integers(1, 70), st.integers(1, 100), st.sampled_from([1, 31, 32, 100, 384]))
def test_a_product_of_few_rows_is_a_linear_layer(monkeypatch, build, rows, depth, columns):
    monkeypatch.setattr(extension, "cpu", extension.runnable_cpu_builds()[build])
    left, weight, bias = (
        tensor.cpu() for tensor in inputs(torch.float32, (rows, depth), (columns, depth), (columns,))
    )
    expected = F.linear(left.double(), weight.double(), bias.double()).float()
    torch.testing.assert_close(
        few_rows_product(left, in_panels(weight), bias), expected, rtol=1e-5, atol=1e-4
    )
