"""The encoder's layer kernels, forward and backward, against eager torch and `torch.compile`.

The shapes are those of 32 titles. On a GPU all three are replayed from CUDA graphs, as in training.
"""

from functools import partial

import pytest
import torch

from pgmwn_fast.data.packing import Packer
from pgmwn_fast.ops._encoder import layers
from pgmwn_fast.ops._encoder.attention import PackedAttention
from pgmwn_fast.training.hardware import mixed_precision

from .op_contest import assert_agree, forward_and_backward
from .workloads import generated_titles

pytestmark = [pytest.mark.full, pytest.mark.parametrize("width", [384, 768])]
HEADS = 12
_CALLS_PER_GRAPH = 50


def positions(device, layout):
    """Returns each token's position [bins, length] in a batch of 32 titles."""
    tokens = generated_titles()[1].tokens.select(slice(32))
    return Packer.fitting([tokens], layout).pack(tokens).grid[1].to(device)


def activations(device, rows, width):
    return torch.randn(rows, width, device=device, dtype=mixed_precision(device), requires_grad=True)


def replayed(run):
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run()
    with torch.cuda.graph(graph, stream=stream):
        for _ in range(_CALLS_PER_GRAPH):
            run()
    return graph.replay


def contest(compare, group, ours, eager, inputs, eager_inputs=None):
    """Checks the kernel against its reference on `inputs`, then times it. The peers may have inputs of their own."""
    torch.compiler.reset()
    our_run = forward_and_backward(ours, inputs)
    assert_agree(our_run, forward_and_backward(partial(ours, fused=False), inputs), tolerance=0.02)
    ops = eager, torch.compile(eager, fullgraph=True, dynamic=False)
    runs, steps = [our_run, *(forward_and_backward(op, eager_inputs or inputs) for op in ops)], 1
    if inputs[0].is_cuda:
        runs, steps = list(map(replayed, runs)), _CALLS_PER_GRAPH
    case = f"{list(inputs[0].shape)}, {str(inputs[0].dtype).removeprefix('torch.')}"
    compare(case, runs[0], {"eager": runs[1], "compiled": runs[2]}, group=group, rounds=10, steps=steps)


def test_gelu(compare, device, width):
    inputs = activations(device, positions(device, "varlen").numel(), 4 * width)
    contest(compare, "GELU", partial(layers.gelu, fused=True), torch.nn.functional.gelu, [inputs])


def test_residual_with_layer_norm(compare, device, width):
    gain, bias = torch.randn(2, width, device=device)

    def ours(branch, residual, fused=True):
        return layers.add_norm(branch, residual, None, gain, bias, 1e-12, fused)[0]

    inputs = [activations(device, positions(device, "varlen").numel(), width) for _ in range(2)]
    contest(compare, "residual with LayerNorm", ours, partial(ours, fused=False), inputs)


def test_attention(compare, device, width):
    end_to_end, in_bins = positions(device, "varlen"), positions(device, "binned")
    ours_qkv, binned_qkv = (activations(device, grid.numel(), 3 * width) for grid in (end_to_end, in_bins))

    def ours(qkv, fused=True):
        return PackedAttention(end_to_end, qkv.dtype, 0.0, fused)(qkv, HEADS)

    eager = partial(PackedAttention(in_bins, binned_qkv.dtype, 0.0, fused=False), heads=HEADS)
    eager(binned_qkv)  # makes the mask, which all layers of a pass share
    contest(compare, "packed attention", ours, eager, [ours_qkv], [binned_qkv])
