"""Reads the autograd graph to decide how each parameter's per-sample gradients are obtained."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.autograd.graph import Node

from pgmwn_fast.meta.tape import Call, Tape


@dataclass
class Routes:
    calls: list[Call]
    """The calls whose rules are used."""
    taped: list[Tensor]
    """Parameters that those rules may serve."""
    general: list[Tensor]
    """Parameters with a use that the tape lacks. All of their gradient takes the general path."""
    derived: list[Tensor]
    """Operands computed from parameters, such as a normalised table or a whole category tower."""
    behind_derived: list[Tensor]
    """The other parameters that `derived` depends on."""
    derived_nodes: list[Node]


def walk(roots: Iterable[Node | None], skip: Mapping[Node, Call]) -> list[Node]:
    """The nodes behind `roots`. A call in `skip` leads to its data inputs alone, not to its operands."""
    seen: dict[Node, None] = {}
    pending = list(roots)
    while pending:
        node = pending.pop()
        if node is None or node in seen:
            continue
        seen[node] = None
        if node in skip:
            pending.extend(skip[node].sources)
        else:
            pending.extend([following for following, _ in node.next_functions])
    return list(seen)


def by_node(calls: Iterable[Call]) -> dict[Node, Call]:
    return {call.edge.node: call for call in calls}


def leaf_of(node: Any) -> Tensor | None:
    return getattr(node, "variable", None)


def _derived_operands(calls: Iterable[Call]) -> list[Tensor]:
    operands = (rule.operand for call in calls for rule in call.rules)
    return list(dict.fromkeys(operand for operand in operands if not operand.is_leaf))


def find_routes(losses: Tensor, tape: Tape, parameters: Sequence[Tensor]) -> Routes:
    usable = by_node(call for call in tape if call.rows is not None)
    # What feeds an operand is shared by all samples, so the calls in there have no per-sample rows.
    derived_nodes = walk((operand.grad_fn for operand in _derived_operands(usable.values())), {})
    for node in derived_nodes:
        usable.pop(node, None)

    reached = walk([losses.grad_fn], usable)
    if any(node.name() == "CheckpointFunctionBackward" for node in reached):
        raise ValueError("reentrant checkpointing hides parameters from autograd: pass use_reentrant=False")
    calls = [usable[node] for node in reached if node in usable]
    # The backward pass stops at the first layer that has one of `parameters`.
    wanted = set(parameters)
    calls = [
        call
        for call in calls
        if any(rule.operand in wanted or not rule.operand.is_leaf for rule in call.rules)
    ]
    general = {leaf_of(node) for node in reached}
    behind_derived = {leaf_of(node) for node in derived_nodes} - general
    return Routes(
        calls=calls,
        taped=[parameter for parameter in parameters if parameter not in general],
        general=[parameter for parameter in parameters if parameter in general],
        derived=_derived_operands(calls),
        behind_derived=[parameter for parameter in parameters if parameter in behind_derived],
        derived_nodes=derived_nodes,
    )
