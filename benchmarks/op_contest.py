"""Runs an op's forward and backward pass against eager torch and `torch.compile`."""

from collections.abc import Callable

import torch
from torch import Tensor

Op = Callable[..., Tensor]
Run = Callable[[], tuple[Tensor, ...]]


def forward_and_backward(op: Op, inputs: list[Tensor]) -> Run:
    """A callable that returns the value of `op(*inputs)` and its gradients."""
    leaves = [tensor for tensor in inputs if tensor.requires_grad]
    upstream: list[Tensor] = []

    def run() -> tuple[Tensor, ...]:
        value = op(*inputs)
        if not upstream:
            upstream.append(torch.arange(value.numel()).cos().view(value.shape).to(value))
        return value, *torch.autograd.grad(value, leaves, upstream)

    return run


def assert_agree(ours: Run, theirs: Run, tolerance: float = 1e-3) -> None:
    for actual, expected in zip(ours(), theirs(), strict=True):
        assert (actual - expected).norm() <= tolerance * expected.norm()


def contest(
    compare: Callable[..., object], case: str, inputs: list[Tensor], ours: Op, eager: Op, to_compile: Op
) -> None:
    """Checks that all three agree, then times them."""
    torch.compiler.reset()
    compiled = torch.compile(to_compile, fullgraph=True, dynamic=False)
    our_run = forward_and_backward(ours, inputs)
    peers = {"eager": forward_and_backward(eager, inputs), "compiled": forward_and_backward(compiled, inputs)}
    for peer in peers.values():
        assert_agree(our_run, peer)
    compare(case, our_run, peers, warmup=1)
