"""The int8 product against its reference, on shapes that fit no tile, and in the passes of a linear layer."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pgmwn_fast.meta.tape.rules import LinearRule
from pgmwn_fast.ops import extension
from pgmwn_fast.ops._encoder import layers, products
from pgmwn_fast.ops._encoder.int8 import Int8Products, has_int8, int8_product, int8_reference

dtypes = st.sampled_from([torch.float32, torch.bfloat16])
sizes = st.one_of(st.integers(1, 70), st.integers(1, 700))


def factor(rows, depth, dtype=torch.float32, is_transposed=False):
    """The rows' sizes differ by orders of magnitude, so one scale for all would not do.

    The numbers have few bits, so that their squares add up to the same in any order.
    """
    sizes = 2.0 ** torch.linspace(-14, -4, rows).round()
    matrix = ((100 * torch.randn(rows, depth)).round() * sizes[:, None]).to(dtype)
    return matrix.T.contiguous().T if is_transposed else matrix


@pytest.fixture(params=["avx2", "avx512"], autouse=True)
def build(request, monkeypatch):
    monkeypatch.setattr(extension, "cpu", extension.runnable_cpu_builds().get(request.param))
    if not has_int8(torch.ones(1)):
        pytest.skip("this processor does not take that build's int8 products")


@pytest.fixture(params=[1, 3], ids="{} threads".format)
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


@settings(max_examples=60)
@given(sizes, sizes, sizes, dtypes, dtypes, st.booleans(), st.booleans())
def test_it_equals_its_reference(
    threads, rows, columns, depth, left_dtype, right_dtype, flips_left, flips_right
):
    torch.manual_seed(0)
    left, right = (
        factor(rows, depth, left_dtype, flips_left),
        factor(columns, depth, right_dtype, flips_right),
    )
    bias, out = torch.randn(columns), torch.full((rows, columns), torch.nan)
    expected = int8_reference(left.float(), right, bias)
    torch.testing.assert_close(int8_product(left, right, bias, out), expected, rtol=1e-5, atol=1e-5)
    assert torch.equal(int8_product(left, right, bias), out.to(left_dtype))


@settings(max_examples=40)
@given(st.integers(1, 200), st.tuples(*[st.sampled_from([-1.0, 0.0, 1.0])] * 4), st.booleans(), st.booleans())
def test_no_sum_overflows_when_the_factors_are_parallel(words, word, is_negated, is_transposed):
    """Numbers of one size make the largest sums that rounding allows."""
    rows = torch.tensor(word).repeat(2, words)
    rows = rows.T.contiguous().T if is_transposed else rows
    other = -rows if is_negated else rows
    torch.testing.assert_close(int8_product(rows, other), rows @ other.T, rtol=0.04, atol=0)


def test_an_outlier_costs_the_other_numbers_little():
    torch.manual_seed(0)
    left, right = torch.randn(200, 384), torch.randn(100, 384)
    left[:, 7], right[:, 7] = 40, 0
    error = (int8_product(left, right) - left @ right.T).norm() / (left @ right.T).norm()
    step_error = 40 / 127 / 12**0.5
    assert error < step_error * (0.7 if extension.cpu.__name__.endswith("avx2") else 1.05)


def test_a_row_does_not_depend_on_the_others(threads):
    left, right = factor(600, 1536), factor(100, 1536)
    assert torch.equal(int8_product(left, right)[301:304], int8_product(left[301:304], right))


@pytest.mark.parametrize("is_transposed", [False, True])
def test_zeros_stay_zeros_and_what_is_not_finite_stays_so(is_transposed):
    odd, ones = torch.tensor([[0, 0, 0], [1, torch.nan, 2], [1, -torch.inf, 2]]), torch.ones(1, 3)
    odd = odd.T.contiguous().T if is_transposed else odd
    for found in (int8_product(odd, ones).flatten(), int8_product(ones, odd).flatten()):
        assert found[0] == 0 and found.isfinite().tolist() == [True, False, False]


def test_a_sum_too_long_for_32_bits_is_left_to_floating_point():
    ones = torch.ones(2, 140_000)
    assert products.product(ones, ones, int8=True).tolist() == [[140_000] * 2] * 2


def test_a_linear_layer_and_its_gradients_are_rounded_but_near_float32():
    torch.manual_seed(0)
    leaves = [torch.randn(shape, requires_grad=True) for shape in ((90, 70), (50, 70), (50,))]
    results, upstream = [], torch.randn(90, 50)
    for int8 in (True, False):
        outputs, _ = layers.linear(*leaves, fused=True, int8=Int8Products(int8, int8))
        results.append([outputs, *torch.autograd.grad(outputs, leaves[:2], upstream)])
    for found, expected in zip(*results, strict=True):
        assert 1e-3 < (found - expected).norm() / expected.norm() < 0.015


@pytest.mark.parametrize(("rows", "when_factored"), [(100, {True, False}), (500, {False}), (700, set())])
def test_the_meta_gradient_is_left_in_float_factors_only_where_that_beats_int8(rows, when_factored):
    weight, inputs = torch.empty(1536, 384), torch.empty(rows, 384)
    savings = {int8: LinearRule(weight, inputs, int8).saving_by_factors() for int8 in (True, False)}
    assert {int8 for int8, saving in savings.items() if saving > 0} == when_factored
