"""The gradient of the meta loss, which the dot products use as their direction."""

from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor

from pgmwn_fast.meta.observer import observing
from pgmwn_fast.meta.routing import find_routes
from pgmwn_fast.meta.rows import RegularRows
from pgmwn_fast.meta.rules import Factored, LinearRule
from pgmwn_fast.meta.tape import Call, Tape

Direction = dict[Tensor, Tensor | Factored]
_ONE_SAMPLE = RegularRows(0, 1)  # the meta loss is one number, so every row belongs to it


def meta_direction(
    forward: Callable[[], Tensor], parameters: Sequence[Tensor], factorable: Collection[Tensor], seed: Tensor
) -> tuple[Tensor, Direction]:
    """The loss that `forward` returns, and `seed` times its gradient.

    The gradient of a `factorable` weight is left as its two factors, if one linear layer is its only use.
    """
    calls: dict[Tensor, tuple[Call, LinearRule]] = {}
    if factorable:
        tape: Tape = []
        with observing(tape):
            loss = forward()
        calls = _single_uses(loss, tape, factorable)
    else:
        loss = forward()
    wanted = [calls[parameter][0].edge if parameter in calls else parameter for parameter in parameters]
    gradients = torch.autograd.grad(loss, wanted, seed.to(loss.dtype), allow_unused=True)  # type: ignore[arg-type]
    direction: Direction = {}
    for parameter, gradient in zip(parameters, gradients, strict=True):
        if gradient is not None and parameter in calls:
            outputs, inputs = parameter.shape
            rule = calls[parameter][1]
            direction[parameter] = Factored(gradient.reshape(-1, outputs), rule.inputs.reshape(-1, inputs))
        elif gradient is not None:
            direction[parameter] = gradient
    return loss.detach(), direction


def _single_uses(
    loss: Tensor, tape: Tape, weights: Collection[Tensor]
) -> dict[Tensor, tuple[Call, LinearRule]]:
    uses: dict[Tensor, list[tuple[Call, LinearRule]]] = {}
    for call in tape:
        rule = call.rules[0]
        if isinstance(rule, LinearRule) and rule.operand in weights:
            call.rows = _ONE_SAMPLE
            uses.setdefault(rule.operand, []).append((call, rule))
    routes = find_routes(loss, tape, list(uses))
    used_elsewhere = {*routes.general, *routes.behind_derived}
    return {
        weight: found[0] for weight, found in uses.items() if len(found) == 1 and weight not in used_elsewhere
    }
