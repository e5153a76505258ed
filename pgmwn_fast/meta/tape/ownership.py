"""Works out, from this step's autograd graph, which sample's loss each element of a tensor can reach.

The tape's rules hold for a layer only if each row of its output reaches one sample's loss. That is traced from the
losses backwards. Where it cannot be shown, as behind BatchNorm or `h[mask]`, a tensor has no owner, and its layer
takes the general path. Nothing is kept from one step to the next.

Owners are written as a stride: element j of the flattened tensor belongs to sample (j // stride) % N. Reshaping does
not change it.
"""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge

from pgmwn_fast.meta.tape import Call
from pgmwn_fast.meta.tape.node_axes import RESHAPES, input_axes, kind_of
from pgmwn_fast.meta.tape.rows import RegularRows

Strides = dict[int, int | None]
"""For each of a node's outputs that the losses depend on. None means that it has no owner."""

# Trying their backward would have side effects, or would miss what a hook does.
_NEVER_TRIED = {"custom CheckpointFunction", "custom BackwardHookFunction"}


def assign_rows(losses: Tensor, tape: Sequence[Call], hooked: Collection[Node]) -> None:
    """Sets the `rows` of each call that has owners. A hook may do anything to the gradients of the `hooked` nodes."""
    samples = len(losses)
    strides = _trace(losses, hooked) if samples > 1 else {}
    for call in tape:
        stride = strides.get(call.edge.node, {}).get(call.edge.output_nr)
        for axis, size in enumerate(call.shape):
            inner = math.prod(call.shape[axis + 1 :])
            if (
                size
                and size % samples == 0
                and all(rule.allows(axis, len(call.shape)) for rule in call.rules)
            ):
                is_blocked = stride == inner * size // samples or (samples == 1 and not hooked)
                if is_blocked or stride == inner:
                    call.rows = RegularRows(axis, samples, interleaved=not is_blocked)
                    break


def _trace(losses: Tensor, hooked: Collection[Node]) -> dict[Node, Strides]:
    root = get_gradient_edge(losses)
    inputs: dict[Node, Any] = {}
    users, pending = Counter[Node](), [root.node]
    while pending:
        node = pending.pop()
        inputs[node] = node.next_functions
        for source, _ in inputs[node]:
            if source is not None:
                users[source] += 1
                if users[source] == 1:
                    pending.append(source)

    strides: dict[Node, Strides] = {root.node: {root.output_nr: losses.shape[1]}}
    ready = [root.node]
    while ready:  # a node comes after all its users
        node = ready.pop()
        if node in hooked:
            strides[node] = dict.fromkeys(strides[node])
        found = _input_strides(node, inputs[node], strides[node], len(losses), losses.device)
        for place, (source, output) in enumerate(inputs[node]):
            if source is not None:
                known = strides.setdefault(source, {})
                if known.setdefault(output, found.get(place)) != found.get(place):
                    known[output] = None
                users[source] -= 1
                if not users[source] and inputs[source]:
                    ready.append(source)
    return strides


def _shape(node: Any, output: int) -> list[int]:
    return node._input_metadata[output].shape


def _input_strides(node: Node, inputs: Any, outputs: Any, samples: int, device: torch.device) -> Strides:
    """Returns the strides of a node's inputs by their place, given those of its `outputs`."""
    kind = kind_of(node)
    if None in outputs.values() or kind in _NEVER_TRIED:
        return {}
    if kind in RESHAPES:
        return {0: outputs[0]}
    shapes = {
        place: _shape(source, output)
        for place, (source, output) in enumerate(inputs)
        if source is not None and not hasattr(source, "variable")  # nothing lies behind a leaf
    }
    if not shapes:
        return {}
    layouts = {_along_axis(_shape(node, output), stride, samples) for output, stride in outputs.items()}
    layout = layouts.pop()
    axes = None if layouts or layout is None else input_axes(node, kind, *layout[:2], shapes)
    if layout is None or axes is None:
        return _by_experiment(node, outputs, shapes, samples, device)
    *_, size, step = layout
    return {
        place: step * math.prod(shapes[place][axis + 1 :])
        for place, axis in axes.items()
        if place in shapes and 0 <= axis < len(shapes[place]) and shapes[place][axis] == size
    }


def _along_axis(shape: Sequence[int], stride: int, samples: int) -> tuple[int, int, int, int] | None:
    """Returns the one axis along which the owner changes, the rank, that axis's size and the stride along it."""
    inner = 1
    for axis in reversed(range(len(shape))):
        if inner and stride % inner == 0 and shape[axis] % (stride // inner * samples) == 0:
            return axis, len(shape), shape[axis], stride // inner
        inner *= shape[axis]
    return None


@torch.no_grad()
def _by_experiment(
    node: Any, outputs: dict[int, int], shapes: dict[int, list[int]], samples: int, device: torch.device
) -> Strides:
    """Runs the backward of one node with some samples silenced, and sees which elements then get exactly zero.

    Each bit of a sample's number silences one half, and then the other. So for any two samples, one run has the first
    without the second, and no mixing can hide, whatever the precision.
    """
    generator, numbers = torch.Generator(device).manual_seed(0), torch.arange(samples, device=device)
    noise = {
        output: torch.randn(_shape(node, output), generator=generator, device=device).view(
            -1, samples, stride
        )
        for output, stride in outputs.items()
    }

    def backward(factors: Tensor) -> dict[int, Tensor]:
        seeds = [
            (noise[output] * factors[:, None]).view(about.shape).to(about.dtype)
            if output in noise
            else torch.zeros(about.shape, dtype=about.dtype, device=device)
            for output, about in enumerate(node._input_metadata)
        ]
        gradients = _call(node, seeds)
        return {place: gradients[place].sum_to_size(shapes[place]) for place in fitting}

    fitting = {place: _possible_strides(shape, samples) for place, shape in shapes.items()}
    halves = [(numbers >> bit) % 2 == side for bit in range((samples - 1).bit_length()) for side in (0, 1)]
    try:
        for is_heard in halves:
            fitting = {place: strides for place, strides in fitting.items() if strides}
            for place, gradient in backward(is_heard).items() if fitting else ():
                fitting[place] = [
                    stride
                    for stride in fitting[place]
                    if not gradient.reshape(-1, samples, stride)[:, ~is_heard].any()
                ]
        if fitting and hasattr(
            node, "apply"
        ):  # a custom function may clip its gradient, and not scale with it
            large, small = (
                backward(torch.full_like(numbers, size, dtype=torch.float32)) for size in (64, 1 / 16)
            )
            fitting = {
                p: s for p, s in fitting.items() if torch.allclose(large[p], 1024 * small[p], 0.02, 0.02)
            }
    except (
        RuntimeError,
        AttributeError,
    ):  # it cannot run by itself, or gives no gradient: the general path will tell
        return {}
    return {place: strides[0] for place, strides in fitting.items() if strides}


def _possible_strides(shape: Sequence[int], samples: int) -> list[int]:
    return [
        step * math.prod(shape[axis + 1 :])
        for axis, size in enumerate(shape)
        if size % samples == 0 and 0 not in shape
        for step in dict.fromkeys([size // samples, 1])
    ]


def _call(node: Any, seeds: Sequence[Tensor]) -> Any:
    """Returns the gradients that a node gives, by their place in its `next_functions`."""
    is_custom = hasattr(node, "apply")
    gradients = node.apply(*seeds) if is_custom else node(*seeds)
    gradients = gradients if isinstance(gradients, tuple | list) else (gradients,)
    if not is_custom:
        return gradients
    # It answers for every argument of its forward, those that are no tensors too.
    needed = (
        gradient for gradient, is_needed in zip(gradients, node.needs_input_grad, strict=False) if is_needed
    )
    return [None if source is None else next(needed) for source, _ in node.next_functions]
