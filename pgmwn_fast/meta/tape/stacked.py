"""Treats all layers of a packed encoder as one, so that a GPU needs a few launches for them and not hundreds.

The layers' inputs are joined side by side in one matrix, and so are their output gradients. Layers of one shape then
share a batched product, and every bias and gain comes from one sum.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from pgmwn_fast.meta.tape import Call, Tape
from pgmwn_fast.meta.tape.routing import Routes, find_routes
from pgmwn_fast.meta.tape.rows import PackedRows
from pgmwn_fast.meta.tape.rules import ElementRule, LinearRule
from pgmwn_fast.ops._encoder.products import write_batched_product
from pgmwn_fast.ops._encoder.sums import mix_terms, row_dots, sample_sums
from pgmwn_fast.ops.dispatch import LAYERS, has_triton

# The joined matrices are copies. Beyond this size they would cost much memory, and launches no longer matter.
_MAX_ELEMENTS = 2**28


def stacks_layers(device: torch.device) -> bool:
    return has_triton(LAYERS, torch.empty(0, device=device))


def _layer_inputs(call: Call) -> Tensor | None:
    """Returns what the weight of a linear layer or the gain of a norm multiplies, or None for any other call."""
    match call.rules:
        case [LinearRule(inputs=inputs), ElementRule(factor=None)]:
            return inputs
        case [ElementRule(factor=factor), ElementRule(factor=None)] if factor is not None:
            return factor()
    return None


def stackable_calls(routes: Routes, parameters: Iterable[Tensor]) -> dict[Call, Tensor]:
    """Finds the linear layers and norms on packed rows that alone use two of `parameters`, and their inputs."""
    uses = Counter(rule.operand for call in routes.calls for rule in call.rules)
    used_once = {parameter for parameter in parameters if uses[parameter] == 1}
    found = {}
    for call in routes.calls:
        if isinstance(call.rows, PackedRows) and all(rule.operand in used_once for rule in call.rules):
            inputs = _layer_inputs(call)
            if inputs is not None:
                found[call] = inputs
    is_one_pass = len({call.rows for call in found}) == 1
    has_both_kinds = len({type(call.rules[0]) for call in found}) == 2
    is_small = sum(call.shape.numel() for call in found) <= _MAX_ELEMENTS
    return found if is_one_pass and has_both_kinds and is_small else {}


class StackedLayers:
    """Holds the per-sample gradients of the calls from `stackable_calls`, in factored form."""

    @torch.no_grad()
    def __init__(self, inputs: Mapping[Call, Tensor], gradients: Mapping[Call, Sequence[Tensor]]) -> None:
        """`gradients` has each call's output gradient [T, F] for each loss term."""
        by_shape = defaultdict(list)
        norms = []
        # In the order of the flat buffer, where the weights of one shape are evenly spaced.
        for call in sorted(inputs, key=lambda call: call.rules[0].operand.storage_offset()):
            if isinstance(call.rules[0], LinearRule):
                by_shape[call.rules[0].operand.shape].append(call)
            else:
                norms.append(call)
        linears = [call for group in by_shape.values() for call in group]

        def joined_gradients(calls: Sequence[Call]) -> list[Tensor]:
            return [torch.cat(term, dim=1) for term in zip(*(gradients[call] for call in calls), strict=True)]

        self._linear_inputs = torch.cat([inputs[call] for call in linears], dim=1)
        self._normalized = torch.cat([inputs[call] for call in norms], dim=1)
        self._linear_gradients, self._norm_gradients = joined_gradients(linears), joined_gradients(norms)
        self._groups = [[call.rules[0].operand for call in group] for group in by_shape.values()]

        assert isinstance(norms[0].rows, PackedRows)
        self.rows = norms[0].rows
        self.weights = [call.rules[0].operand for call in linears]
        self.small_operands = [
            [call.rules[1].operand for call in linears],
            [call.rules[0].operand for call in norms],
            [call.rules[1].operand for call in norms],
        ]
        """The linear layers' biases, the norms' gains, and the norms' biases."""

    @torch.no_grad()
    def small_gradients(self, owner: Tensor | None, samples: int) -> list[list[Tensor]]:
        """Returns the per-sample gradients [samples, F] for each list in `small_operands` and each loss term."""
        of_gains = [gradient * self._normalized for gradient in self._norm_gradients]
        return [
            [sample_sums(term, owner, samples, fused=True) for term in terms]
            for terms in (self._linear_gradients, of_gains, self._norm_gradients)
        ]

    @torch.no_grad()
    def write_weight_gradients(self, coefficients: Tensor | None, out: Mapping[Tensor, Tensor]) -> None:
        """Writes the gradient of sum(coefficients * losses) for each of `weights`. None leaves one term as it is."""
        if coefficients is None:
            (mixed,) = self._linear_gradients
        else:
            mixed = mix_terms(self._linear_gradients, self.rows.owner, coefficients, fused=True)
        for weights, inputs, gradients in self._by_shape(mixed):
            targets = [out[weight] for weight in weights]
            in_place = _as_one_tensor(targets)
            results = targets[0].new_empty(len(targets), *targets[0].shape) if in_place is None else in_place
            write_batched_product(gradients.mT, inputs, results)
            if in_place is None:
                torch._foreach_copy_(targets, results.unbind())

    @torch.no_grad()
    def row_dots(self, direction: Mapping[Tensor, Tensor]) -> list[Tensor]:
        """Returns [T] for each loss term: each row's part in its sample's dot product with the moves of `weights`."""
        tangents = torch.empty_like(self._linear_gradients[0])
        for weights, inputs, of_group in self._by_shape(tangents):
            moves = [
                direction[weight] if weight in direction else torch.zeros_like(weight) for weight in weights
            ]
            stacked = inputs.new_empty(len(moves), *moves[0].shape)
            torch._foreach_copy_(stacked.unbind(), moves)
            write_batched_product(inputs, stacked.mT, of_group)
        return [row_dots(tangents, gradient, 0, fused=True) for gradient in self._linear_gradients]

    def _by_shape(self, outputs: Tensor) -> Iterator[tuple[list[Tensor], Tensor, Tensor]]:
        """Yields the L weights of each shape, their inputs [L, T, in] and their part [L, T, out] of `outputs`."""
        output_parts, input_parts = (
            joined.split([len(group) * group[0].shape[axis] for group in self._groups], dim=1)
            for axis, joined in enumerate((outputs, self._linear_inputs))
        )
        for group, *parts in zip(self._groups, input_parts, output_parts, strict=True):
            of_inputs, of_outputs = (part.unflatten(1, (len(group), -1)).transpose(0, 1) for part in parts)
            yield group, of_inputs, of_outputs


def _as_one_tensor(matrices: Sequence[Tensor]) -> Tensor | None:
    """Returns a view [L, M, N] of `matrices` if they are evenly spaced in one buffer."""
    first = matrices[0]
    spacing = matrices[1].storage_offset() - first.storage_offset() if len(matrices) > 1 else first.numel()
    is_even = spacing >= first.numel() and all(
        matrix.is_contiguous()
        and matrix.untyped_storage().data_ptr() == first.untyped_storage().data_ptr()
        and matrix.storage_offset() == first.storage_offset() + index * spacing
        for index, matrix in enumerate(matrices)
    )
    return first.as_strided((len(matrices), *first.shape), (spacing, *first.stride())) if is_even else None


def stacked_backward(
    outputs: Tensor, seed: Tensor, tape: Tape, out: Mapping[Tensor, Tensor]
) -> tuple[list[Tensor], dict[Tensor, Tensor]]:
    """Takes one backward pass from `outputs`, with the stacked layers' gradients made from `tape`.

    Returns the parameters whose gradients it wrote into `out`, and the gradients of all others that are in use.
    """
    inputs: dict[Call, Tensor] = {}
    if tape:
        routes = find_routes(outputs, tape, list(out))
        inputs = stackable_calls(routes, set(routes.taped) - set(routes.behind_derived))
    stacked = {rule.operand for call in inputs for rule in call.rules}
    others = [parameter for parameter in out if parameter not in stacked]
    wanted = [*others, *(call.edge for call in inputs)]
    results = torch.autograd.grad(outputs, wanted, seed, allow_unused=True)  # type: ignore[arg-type]
    gradients = {
        parameter: result for parameter, result in zip(others, results, strict=False) if result is not None
    }
    if not inputs:
        return [], gradients

    layers = StackedLayers(
        inputs, {call: [result] for call, result in zip(inputs, results[len(others) :], strict=True)}
    )
    layers.write_weight_gradients(None, out)
    for operands, (sums,) in zip(layers.small_operands, layers.small_gradients(None, 1), strict=True):
        gradients.update(zip(operands, sums[0].split([len(operand) for operand in operands]), strict=True))
    return layers.weights, gradients
