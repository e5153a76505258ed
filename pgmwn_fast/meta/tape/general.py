"""The general path: plain autograd, for what the tape cannot serve. It holds when samples interact."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor


class Jacobian:
    """Products with the Jacobian of `outputs` by `parameters`, on a graph that is kept alive."""

    def __init__(self, outputs: Sequence[Tensor], parameters: Sequence[Tensor]) -> None:
        self._outputs = outputs
        self._parameters = parameters
        self._seeds: list[Tensor] = []
        self._pulled: dict[Tensor, Tensor] = {}

    def pull_back(self, seeds: Sequence[Tensor]) -> dict[Tensor, Tensor]:
        """seeds^T J, by parameter. The first call keeps its own graph, for `push_forward`."""
        is_first = not self._seeds
        if is_first:
            seeds = self._seeds = [seed.detach().requires_grad_() for seed in seeds]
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
            self.pull_back([torch.zeros_like(output) for output in self._outputs])
        moved = [p for p, pulled in self._pulled.items() if p in direction and pulled.requires_grad]
        if not moved:
            return [torch.zeros_like(seed) for seed in self._seeds]
        return torch.autograd.grad(
            [self._pulled[parameter] for parameter in moved],
            self._seeds,
            [direction[parameter] for parameter in moved],
            retain_graph=True,
            materialize_grads=True,
        )
