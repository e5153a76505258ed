"""What only a GPU can show."""

import subprocess
import sys

import pytest
import torch

from pgmwn_fast import ops

from .cases import NAMES, make_case
from .definitions import assert_near, value_and_gradients

pytestmark = pytest.mark.gpu


def test_the_automatic_choice_takes_the_kernels():
    assert ops.verify_kernels("cuda") == []
    assert list(ops.backends("cuda").values()) == ["cuda", *["triton"] * 5]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("impl", ["auto", "torch"])
@pytest.mark.parametrize("autocast", [False, True])
def test_a_graph_replays_on_new_inputs(name, impl, autocast):
    dtype = torch.bfloat16 if autocast else torch.float32
    ours, _, inputs = make_case(name, "cuda", dtype, rows=32, columns=229, impl=impl)

    def step():
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
            value = ours(*leaves)
        first = torch.autograd.grad(value.square().sum(), leaves, retain_graph=True)
        again = torch.autograd.grad(value.square().sum(), leaves, create_graph=True)
        return value.detach(), *first, *torch.autograd.grad(again[0].square().sum(), leaves)

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step()
    for _ in range(2):
        for tensor in inputs:
            tensor.detach().normal_()
        graph.replay()
        torch.testing.assert_close(captured, step(), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["ldam", "prior", "nearest"])
def test_thousands_of_programs_agree_with_the_definition_and_repeat(name):
    ours, definition, inputs = make_case(name, "cuda", torch.float32, rows=6000, columns=768)
    actual = value_and_gradients(ours, *inputs)
    expected = value_and_gradients(definition, *(tensor.double() for tensor in inputs))
    for result, wanted in zip(actual, expected, strict=True):
        assert_near(result, wanted)
    for _ in range(20):
        torch.testing.assert_close(value_and_gradients(ours, *inputs), actual, rtol=0, atol=0)


@pytest.mark.parametrize(
    "call", ["weighted_ldam_loss(matrix, indices, matrix[0])", "nearest_category_distance(matrix, indices)"]
)
def test_an_index_out_of_range_is_a_device_assert(call):
    program = (
        "import torch; from pgmwn_fast.ops import *;"
        "matrix, indices = torch.rand(2, 5).cuda(), torch.tensor([0, 5]).cuda();"
        f"{call}; torch.cuda.synchronize()"
    )
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert run.returncode != 0 and "device-side assert" in run.stderr
