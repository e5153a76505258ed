"""Computes the gradient of the meta loss, which the dot products use as their direction."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor

from pgmwn_fast.meta.parts import ForwardBackward
from pgmwn_fast.meta.tape import Call, Tape, recording
from pgmwn_fast.meta.tape.observer import observing
from pgmwn_fast.meta.tape.routing import find_routes
from pgmwn_fast.meta.tape.rows import RegularRows
from pgmwn_fast.meta.tape.rules import Factored, LinearRule
from pgmwn_fast.ops._encoder.sums import sample_sums
from pgmwn_fast.ops.dispatch import has_layer_kernels

Direction = dict[Tensor, Tensor | Factored]
_ONE_SAMPLE = RegularRows(0, 1)  # the meta loss is one number, so every row belongs to it


def meta_direction(
    forward: Callable[[], Tensor],
    parameters: Sequence[Tensor],
    factorable: Collection[Tensor],
    seed: Tensor,
    records_own_tape: bool,
) -> tuple[Tensor, Direction]:
    """Returns the loss that `forward` gives, and `seed` times its gradient.

    The gradient of a `factorable` weight is left as its two factors, if one linear layer is its only use.
    """
    calls: dict[Tensor, Call] = {}
    if factorable:
        tape: Tape = []
        with (recording if records_own_tape else observing)(tape):
            loss = forward()
        calls = _single_uses(loss, tape, factorable)
    else:
        loss = forward()
    wanted = [calls[parameter].edge if parameter in calls else parameter for parameter in parameters]
    gradients = torch.autograd.grad(loss, wanted, seed.to(loss.dtype), allow_unused=True)  # type: ignore[arg-type]
    direction: Direction = {}
    for parameter, gradient in zip(parameters, gradients, strict=True):
        if gradient is not None:
            direction[parameter] = (
                _from_output(calls[parameter], parameter, gradient) if parameter in calls else gradient
            )
    return loss.detach(), direction


def flat_meta_direction(
    passes: ForwardBackward, samples: int, parameters: Sequence[Tensor], seed: Tensor
) -> Direction:
    """Returns `seed` times the gradient of the mean loss, in one buffer, which takes few messages and few launches."""
    sizes = [parameter.numel() for parameter in parameters]
    pieces = parameters[0].new_empty(sum(sizes)).split(sizes)
    out = {parameter: piece.view_as(parameter) for parameter, piece in zip(parameters, pieces, strict=True)}
    used = passes.backward((seed / samples).expand(samples, 1), out)
    return {parameter: move for parameter, move in out.items() if parameter in used}


def _from_output(call: Call, parameter: Tensor, gradient: Tensor) -> Tensor | Factored:
    """Returns the gradient of a linear layer's weight or bias, given that of its output."""
    rule = call.rules[0]
    assert isinstance(rule, LinearRule)
    outputs, inputs = rule.operand.shape
    gradient = gradient.reshape(-1, outputs)
    if parameter is rule.operand:
        return Factored(gradient, rule.inputs.reshape(-1, inputs))
    return sample_sums(gradient, None, 1, has_layer_kernels(gradient)).view_as(parameter).to(parameter.dtype)


def _single_uses(loss: Tensor, tape: Tape, weights: Collection[Tensor]) -> dict[Tensor, Call]:
    """Finds the one call of each of `weights` and of its bias, for whose sake a fused layer would form both."""
    linear = [
        call for call in tape if isinstance(call.rules[0], LinearRule) and call.rules[0].operand in weights
    ]
    for call in tape:
        call.rows = _ONE_SAMPLE if call in linear else None
    uses = Counter(rule.operand for call in linear for rule in call.rules)
    routes = find_routes(loss, tape, list(uses))
    single = {operand for operand, count in uses.items() if count == 1} - {
        *routes.general,
        *routes.behind_derived,
    }
    return {
        rule.operand: call
        for call in linear
        for rule in call.rules
        if {rule.operand, call.rules[0].operand} <= single and rule.operand.numel() >= call.shape[-1]
    }
