"""More than 2^31 elements or pairs. These take 10 GB, so they run only with PGMWN_TEST_HUGE=1."""

import math
import os

import numpy
import pytest
import torch

from pgmwn_fast import ops

from . import definitions
from .definitions import assert_near, value_and_gradients

pytestmark = pytest.mark.skipif(os.environ.get("PGMWN_TEST_HUGE") != "1", reason="set PGMWN_TEST_HUGE=1")


def zeros_with_random_tail(rows, columns, tail, device):
    # numpy's zeros take no memory until they are written.
    matrix = torch.from_numpy(numpy.zeros((rows, columns), numpy.float32)).to(device)
    matrix[-tail:] = torch.rand(tail, columns)
    assert (rows - tail) * columns > 2**31
    return matrix


def test_ldam(each_device):
    logits = zeros_with_random_tail(66_000, 32_771, 9, each_device)
    target, margins = torch.randint(32_771, (66_000,)).to(each_device), torch.rand(32_771).to(each_device)
    losses = ops.weighted_ldam_loss(logits.requires_grad_(), target, margins, reduction="none")
    (gradient,) = torch.autograd.grad(losses.sum(), logits)
    tail = logits.detach()[-9:].double().requires_grad_()
    expected = definitions.ldam(tail, target[-9:], margins, reduction="none")
    assert_near(losses[-9:], expected)
    assert_near(gradient[-9:], *torch.autograd.grad(expected.sum(), tail))


def test_nearest(each_device):
    table = zeros_with_random_tail(2_100_000, 1024, 9, each_device)
    rows = torch.arange(len(table) - 9, len(table), device=each_device)
    distance, gradient = value_and_gradients(lambda x: ops.nearest_category_distance(x, rows)[0], table)
    expected = value_and_gradients(lambda x: definitions.nearest(x)[0], table[-9:].double())
    assert_near(distance, expected[0])
    assert_near(gradient[-9:], expected[1])


def test_order(each_device):
    # Scores are 1 in the upper half of the keys and 0 in the lower, so the loss has a closed form.
    half = 35_000
    key = torch.arange(2 * half, device=each_device)
    across, within = half**2, half * (half - 1)
    assert across + within > 2**31
    expected = (across * math.log1p(math.e) + within * math.log(2)) / (across + within)
    assert ops.pairwise_order_loss((key >= half).float(), key).item() == pytest.approx(expected, rel=1e-5)
