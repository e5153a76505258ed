"""The tape: a record of the layer calls of one forward pass.

Recording changes nothing in the pass or in its autograd graph, so whatever the tape misses can still be
reached by autograd. A model that sets `records_own_tape = True` calls the layer functions below, and says
which sample owns each row. Any other model is watched by `observer.py`.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge
from torch.nn.attention import SDPBackend, sdpa_kernel

from pgmwn_fast.meta.tape.rows import Rows
from pgmwn_fast.meta.tape.rules import ElementRule, LinearRule, Rule


@dataclass(eq=False)
class Call:
    """One call of a layer."""

    edge: GradientEdge
    """Where the output's gradient arrives. An edge, unlike a tensor, outlives in-place changes."""
    shape: torch.Size
    sources: Sequence[Node]
    """The graph nodes of the layer's data inputs."""
    rules: list[Rule]
    rows: Rows | None
    """None while nobody knows which sample owns which row."""


Tape = list[Call]


class FirstOrderTape(Tape):
    """A tape for one ordinary backward pass, which needs no second derivative of anything."""


_active_tape: ContextVar[Tape | None] = ContextVar("active_tape", default=None)


@contextmanager
def recording(tape: Tape | None) -> Iterator[None]:
    token = _active_tape.set(tape)
    try:
        yield
    finally:
        _active_tape.reset(token)


def twice_differentiable() -> AbstractContextManager[None]:
    """Wraps a part of the model that takes the general path, since fused attention has no second derivative."""
    tape = _active_tape.get()
    return nullcontext() if tape is None or isinstance(tape, FirstOrderTape) else sdpa_kernel(SDPBackend.MATH)


def nodes_of(*tensors: Tensor | None) -> list[Node]:
    trained = [tensor for tensor in tensors if tensor is not None and tensor.requires_grad]
    return [tensor.grad_fn or get_gradient_edge(tensor).node for tensor in trained]


def _unviewed(output: Tensor) -> Tensor:
    """Returns the base of a reshaped view. An in-place change routes the graph around the view, but not the base."""
    base = output._base
    if base is None or base.grad_fn is None or base.numel() != output.numel():
        return output
    return base if base.is_contiguous() and output.is_contiguous() else output


def record(output: Tensor, sources: Sequence[Node], rules: Sequence[Rule], rows: Rows | None) -> Tensor:
    """Puts a call on the active tape, if there is one, and hands back its output."""
    tape = _active_tape.get()
    trained = [rule for rule in rules if rule.operand.requires_grad]
    if tape is not None and trained and output.grad_fn is not None:
        tape.append(Call(get_gradient_edge(_unviewed(output)), output.shape, sources, trained, rows))
    return output


def affine_rules(
    gain: Tensor | None, bias: Tensor | None, shape: Sequence[int], factor: Callable[[], Tensor] | None = None
) -> list[Rule]:
    """Returns the rules of output = factor() * gain + bias."""
    pairs = ((gain, factor), (bias, None))
    return [ElementRule(operand, shape, factor) for operand, factor in pairs if operand is not None]


def linear_rules(inputs: Tensor, weight: Tensor, bias: Tensor | None, int8: bool = False) -> list[Rule]:
    return [LinearRule(weight, inputs, int8), *affine_rules(None, bias, () if bias is None else bias.shape)]


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None, rows: Rows | None) -> Tensor:
    return record(F.linear(inputs, weight, bias), nodes_of(inputs), linear_rules(inputs, weight, bias), rows)


def scaled(inputs: Tensor, gain: Tensor, rows: Rows | None) -> Tensor:
    return record(inputs * gain, nodes_of(inputs), affine_rules(gain, None, gain.shape, lambda: inputs), rows)


def layer_norm(inputs: Tensor, norm: nn.LayerNorm, rows: Rows | None) -> Tensor:
    shape = norm.normalized_shape
    rules = affine_rules(norm.weight, norm.bias, shape, lambda: F.layer_norm(inputs, shape, eps=norm.eps))
    return record(norm(inputs), nodes_of(inputs), rules, rows)
