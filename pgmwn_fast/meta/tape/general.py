"""The general path: plain autograd, for what the tape cannot serve. It holds when samples interact."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pgmwn_fast.meta.tape import tangents
from pgmwn_fast.meta.tape.node_axes import SKIPPING_LINEAR, kind_of
from pgmwn_fast.meta.tape.routing import walk

_TOLERANCE, _HALF_TOLERANCE = 1e-4, 0.05


class Jacobian:
    """Products with the Jacobian of `outputs` by `parameters`, on a graph that is kept alive."""

    def __init__(self, outputs: Sequence[Tensor], parameters: Sequence[Tensor], is_stock: bool) -> None:
        """In a graph that `is_stock`, slow nodes get quicker rules and custom functions are checked."""
        self._outputs, self._parameters, self._is_stock = outputs, parameters, is_stock
        self._seeds: list[Tensor] = []
        self._pulled: dict[Tensor, Tensor] = {}

    def pull_back(self, seeds: Sequence[Tensor]) -> dict[Tensor, Tensor]:
        """seeds^T J, by parameter. The first call keeps its own graph, for `push_forward`."""
        is_first = not self._seeds
        if is_first:
            seeds = self._seeds = [seed.detach().requires_grad_() for seed in seeds]
        with _watching_nodes(self._outputs if is_first and self._is_stock else ()):
            gradients = torch.autograd.grad(
                self._outputs,
                self._parameters,
                seeds,
                retain_graph=True,
                create_graph=is_first,
                allow_unused=True,
            )
        pulled = {p: g for p, g in zip(self._parameters, gradients, strict=True) if g is not None}
        if is_first:
            self._pulled = pulled
        return pulled

    def push_forward(self, direction: Mapping[Tensor, Tensor]) -> Sequence[Tensor]:
        """J direction, by output: the pull-back is linear in its seeds, so differentiate it by them."""
        if not self._seeds:
            self.pull_back([torch.ones_like(output) for output in self._outputs])
        moved = [p for p, pulled in self._pulled.items() if p in direction and pulled.requires_grad]
        if not moved:
            return [torch.zeros_like(seed) for seed in self._seeds]
        try:
            return torch.autograd.grad(
                [self._pulled[parameter] for parameter in moved],
                self._seeds,
                [direction[parameter] for parameter in moved],
                retain_graph=True,
                materialize_grads=True,
            )
        except RuntimeError as error:
            if "not implemented" not in str(error):
                raise
            raise _not_differentiable(str(error)) from error


def _not_differentiable(cause: str) -> ValueError:
    return ValueError(
        f"the model needs the general path, and has a function whose backward pass is not differentiable: {cause}"
    )


@contextmanager
def _watching_nodes(outputs: Sequence[Tensor]) -> Iterator[None]:
    with ExitStack() as hooks:
        for node in walk([output.grad_fn for output in outputs], {}):
            if kind_of(node) in tangents.RULES:
                hooks.enter_context(node.register_hook(partial(_with_rule, node)))
            elif hasattr(node, "apply") and kind_of(node) != SKIPPING_LINEAR:
                hooks.enter_context(node.register_hook(partial(_check_custom, node.name())))
        yield


def _with_rule(node: Any, gradients: Any, seeds: Any) -> Any:
    if any(gradient is not None and gradient.is_sparse for gradient in gradients):
        raise ValueError("sparse embedding gradients are not supported: build the layer with sparse=False")
    if seeds[0] is None:
        return None
    return tangents.WithRule.apply(seeds[0], partial(tangents.RULES[kind_of(node)], node), gradients)


def _check_custom(name: str, gradients: Any, seeds: Any) -> None:
    """Refuses a backward that autograd cannot follow, which would otherwise count as zero with no error.

    A backward is linear: g = A s. If autograd knows A, then <A^T g, s> is <g, g>.
    """
    gradients = [gradient for gradient in gradients if gradient is not None]
    seeds = [seed for seed in seeds if seed is not None and seed.requires_grad]
    followed = [gradient for gradient in gradients if gradient.requires_grad]
    if not (seeds and gradients):
        return
    expected, found = sum(float(gradient.detach().double().square().sum()) for gradient in gradients), 0.0
    if followed:
        back = torch.autograd.grad(followed, seeds, followed, retain_graph=True, materialize_grads=True)
        found = sum(float((a.detach().double() * b.detach()).sum()) for a, b in zip(back, seeds, strict=True))
    is_half = any(tensor.element_size() < 4 for tensor in (*gradients, *seeds))
    if abs(found - expected) > (_HALF_TOLERANCE if is_half else _TOLERANCE) * expected:
        raise _not_differentiable(name)
