"""Runs a forward pass and turns it into `SampleGradients`, for self-taping models and for stock ones."""

import warnings
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pgmwn_fast.meta.tape import Tape, recording, twice_differentiable
from pgmwn_fast.meta.tape.layout_probe import Probe, candidate_layouts, norm, probe_layouts, sample_factors
from pgmwn_fast.meta.tape.observer import observing
from pgmwn_fast.meta.tape.routing import Routes, by_node, find_routes, leaf_of, walk
from pgmwn_fast.meta.tape.rows import RegularRows
from pgmwn_fast.meta.tape.sample_gradients import SampleGradients

Forward = Callable[[], tuple[Tensor, Any]]
"""Returns the losses [N, K] and the weight net's input."""
Recording = tuple[Tensor, Any, SampleGradients]

RECHECK_EVERY = 64
_REMEMBERED_GRAPHS = 256
# Whole gradients are summed in another order than autograd's, and cuDNN rounds float32 to TF32.
_TOLERANCE = {torch.float64: 1e-8, torch.float32: 5e-3, torch.float16: 5e-2, torch.bfloat16: 5e-2}


def record_own_tape(
    forward: Forward, parameters: Sequence[Tensor], loss_scale: Tensor | float, keep_graph: bool = False
) -> Recording:
    tape: Tape = []
    with recording(tape):
        losses, features = forward()
    return (
        losses,
        features,
        SampleGradients(losses, find_routes(losses, tape, parameters), loss_scale, keep_graph),
    )


@dataclass
class _Finding:
    layouts: list[RegularRows | None]
    uses: int = 0

    def is_due(self) -> bool:
        """After 2, 4, 8, ... uses, since a gate that starts at zero hides an interaction; then at intervals."""
        return self.uses % RECHECK_EVERY == 0 or (self.uses > 1 and self.uses.bit_count() == 1)


class StockRecorder:
    """Watches any model. What it learns about an autograd graph is checked against autograd before use."""

    def __init__(self, use_tape: bool) -> None:
        self._use_tape = use_tape
        self._findings: dict[Hashable, _Finding] = {}
        self._generator = torch.Generator().manual_seed(0)
        self._fuse_attention = False
        self._needed_plain_attention = False

    def __call__(
        self,
        forward: Forward,
        parameters: Sequence[Tensor],
        loss_scale: Tensor | float,
        keep_graph: bool = False,
    ) -> Recording:
        losses, features, tape = self._observe(forward)
        candidates = [candidate_layouts(call, len(losses)) for call in tape]
        key = (
            tuple([(type(node), id(leaf_of(node))) for node in walk([losses.grad_fn], by_node(tape))]),
            tuple([id(rule.operand) if rule.operand.is_leaf else 0 for call in tape for rule in call.rules]),
            tuple(candidates),
        )
        finding, probe = self._findings.get(key), None
        if finding is None or finding.is_due():
            factors = sample_factors(losses, self._generator)
            probe = probe_layouts(losses, tape, candidates, factors, loss_scale)
            finding = _revise(finding, probe)
        for call, rows in zip(tape, finding.layouts, strict=True):
            call.rows = rows

        routes = find_routes(losses, tape, parameters)
        was_fused = self._fuse_attention
        self._needed_plain_attention |= _differentiates_attention_twice(routes)
        self._fuse_attention = not self._needed_plain_attention
        if was_fused and not self._fuse_attention:
            return self(forward, parameters, loss_scale, keep_graph)

        gradients = SampleGradients(losses, routes, loss_scale, keep_graph or probe is not None)
        if probe is not None and not self._matches_autograd(losses, gradients, probe, loss_scale):
            if not self._use_tape:
                raise RuntimeError(
                    "per-sample gradients differ from autograd's: the model has a function whose backward pass "
                    "is not differentiable, such as a custom autograd.Function"
                )
            warnings.warn("the tape differs from autograd: taking the slower general path", stacklevel=2)
            self._use_tape = False
            return self(forward, parameters, loss_scale, keep_graph)
        if probe is None or probe.is_conclusive:
            finding.uses += 1
            if len(self._findings) >= _REMEMBERED_GRAPHS and key not in self._findings:
                self._findings.clear()
            self._findings[key] = finding
        return losses, features, gradients

    def _observe(self, forward: Forward) -> tuple[Tensor, Any, Tape]:
        tape: Tape = []
        with observing(tape), nullcontext() if self._fuse_attention else twice_differentiable():
            losses, features = forward()
        return losses, features, tape if self._use_tape else []

    def _matches_autograd(
        self, losses: Tensor, gradients: SampleGradients, probe: Probe, loss_scale: Tensor | float
    ) -> bool:
        parameters = list(gradients.parameters)
        factors = sample_factors(losses, self._generator)[:, None].expand_as(losses)
        expected = torch.autograd.grad(
            losses, parameters, factors * loss_scale, retain_graph=True, materialize_grads=True
        )
        found = {parameter: torch.zeros_like(parameter) for parameter in parameters}
        gradients.weighted_grad(factors, found)
        tolerance, total = _TOLERANCE[probe.coarsest_dtype], norm(expected)
        if not 0 < total < float("inf"):
            return True
        # Each parameter is held to its own size, so that a large one cannot hide a small one. The floor is for
        # gradients that are zero but for rounding, such as that of attention's key bias.
        sizes = [norm([gradient]) + 0.01 * total for gradient in expected]
        direction, expected_dot = {}, 0.0
        for parameter, gradient, size in zip(parameters, expected, sizes, strict=True):
            if norm([found[parameter] - gradient]) > tolerance * size:
                return False
            direction[parameter] = gradient / size
            expected_dot += norm([gradient]) ** 2 / size
        found_dot = float((gradients.dots(direction) * factors).sum())
        return not abs(found_dot - expected_dot) > tolerance * expected_dot


def _revise(known: _Finding | None, probe: Probe) -> _Finding:
    if known is None:
        return _Finding([fits[0] if fits else None for fits in probe.fitting])
    pairs = zip(known.layouts, probe.fitting, strict=True)
    layouts = [rows if rows in fits else None for rows, fits in pairs]
    if layouts != known.layouts:
        warnings.warn(
            "samples have begun to interact in this model, so some layers now take the general path. Up to "
            f"{min(known.uses, RECHECK_EVERY) - 1} earlier steps may have missed it; tape=False rules that out",
            stacklevel=2,
        )
    return _Finding(layouts, known.uses)


def _differentiates_attention_twice(routes: Routes) -> bool:
    names = (node.name() for node in routes.derived_nodes)
    return bool(routes.general) or any("Softmax" in name or "ScaledDotProduct" in name for name in names)
