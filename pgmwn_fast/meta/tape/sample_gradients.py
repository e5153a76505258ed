"""Holds the per-sample gradients of one batch, in factored form.

With g[i, k] the gradient of loss term k of sample i, the meta step needs only two things of them:
`weighted_grad`, the sum of c[i, k] * g[i, k], and `dots`, every <g[i, k], direction>.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain

import torch
from torch import Tensor

from pgmwn_fast.meta.exchange import Done
from pgmwn_fast.meta.tape import Call
from pgmwn_fast.meta.tape.general import Jacobian
from pgmwn_fast.meta.tape.routing import Routes
from pgmwn_fast.meta.tape.rows import PackedRows, RegularRows, Rows, spread_over
from pgmwn_fast.meta.tape.rules import ElementRule, Factored, LinearRule, ProductRule, TransposedLinearRule
from pgmwn_fast.meta.tape.silent_rows import is_worth_checking, live_rows
from pgmwn_fast.meta.tape.stacked import StackedLayers, stackable_calls, stacks_layers
from pgmwn_fast.ops._encoder.sums import row_dots
from pgmwn_fast.ops.dispatch import has_layer_kernels

# Multiplications. Below this, and on a GPU, watching the meta pass costs more than factors save.
_WORTH_FACTORING = 2e7


def output_gradients(
    losses: Tensor, calls: Sequence[Call], seed: Tensor, keep_graph: bool
) -> list[Tensor | None]:
    """Takes one backward pass that stops at the calls' outputs, and so spends nothing on weight gradients."""
    if not calls:
        return []
    edges = [call.edge for call in calls]
    gradients = torch.autograd.grad(losses, edges, seed, retain_graph=keep_graph, allow_unused=True)
    return [None if g is None else g.reshape(call.shape) for call, g in zip(calls, gradients, strict=True)]


def _without_silent_rows(
    rule: ProductRule, rows: Rows, gradients: list[Tensor]
) -> tuple[ProductRule, Rows, list[Tensor]]:
    first = gradients[0]
    is_linear = isinstance(rule, LinearRule | TransposedLinearRule)
    if not (is_linear and isinstance(rows, RegularRows) and is_worth_checking(rule.inputs, first.shape[-1])):
        return rule, rows, gradients
    live = live_rows(*(gradient.flatten(0, -2) for gradient in gradients))
    if live is None:
        return rule, rows, gradients
    along_axis = rows.spread(torch.arange(rows.samples), first.shape[rows.axis])
    owners = along_axis[live // first.shape[rows.axis + 1 : -1].numel() % len(along_axis)]
    inputs, *kept = (part.detach().flatten(0, -2).index_select(0, live) for part in (rule.inputs, *gradients))
    return replace(rule, inputs=inputs), PackedRows(owners, rows.samples), kept


class SampleGradients:
    def __init__(
        self,
        losses: Tensor,
        routes: Routes,
        loss_scale: Tensor | float = 1.0,
        keep_graph: bool = False,
        is_stock: bool = False,
    ) -> None:
        """`losses` is [N, K]. Every result carries the factor `loss_scale`."""
        self._loss_scale = loss_scale
        self._shape = losses.shape
        self._dtype = torch.promote_types(losses.dtype, torch.float32)
        self._device = losses.device
        self._loss_dtype = losses.dtype
        self._general = Jacobian([losses], routes.general, is_stock) if routes.general else None
        self._derived = routes.derived if routes.behind_derived else []
        self._shared = Jacobian(self._derived, routes.behind_derived, is_stock) if self._derived else None

        self.parameters = {*routes.general, *routes.behind_derived}
        """The parameters that the losses depend on."""
        self._products: list[tuple[ProductRule, Rows, list[Tensor]]] = []
        self._small_operands: list[Tensor] = []
        small_gradients = []
        served = {*routes.taped, *self._derived}
        by_call = self._run_backward(losses, routes.calls, keep_graph or bool(routes.general))
        stackable = stackable_calls(routes, routes.taped) if stacks_layers(self._device) else {}
        of_stackable = {}
        for call in routes.calls:
            gradients = by_call.pop()  # so that what only small operands need is freed as we go
            if call in stackable:
                of_stackable[call] = gradients
                self.parameters.update(rule.operand for rule in call.rules)
                continue
            for rule in call.rules:
                if rule.operand not in served or call.rows is None or not gradients:
                    continue
                if rule.operand.is_leaf:
                    self.parameters.add(rule.operand)
                if isinstance(rule, ProductRule):
                    entry = rule, call.rows, gradients
                    self._products.append(_without_silent_rows(*entry) if is_stock else entry)
                elif isinstance(rule, ElementRule):
                    self._small_operands.append(rule.operand)
                    with torch.no_grad():
                        small_gradients.append(rule.sample_gradients(gradients, call.rows))
        self.has_silent_rows = is_stock and any(isinstance(rows, PackedRows) for _, rows, _ in self._products)
        self._stacked = StackedLayers(stackable, of_stackable) if stackable else None
        if self._stacked is not None:
            self._small_operands += chain.from_iterable(self._stacked.small_operands)
            small_gradients += self._stacked.small_gradients(self._stacked.rows.owner, len(losses))
        self._needed_whole = {*routes.general, *routes.behind_derived, *self._small_operands}
        # [N * K, all small operands]: one product then serves every bias and gain of the model.
        self._small = None
        if small_gradients:
            terms = [torch.cat(term, dim=1) for term in zip(*small_gradients, strict=True)]
            self._small = torch.stack(terms, dim=1).flatten(0, 1).to(self._dtype)

    def _run_backward(self, losses: Tensor, calls: Sequence[Call], keep_graph: bool) -> list[list[Tensor]]:
        """Returns each call's output gradient for each loss term, last call first."""
        terms = losses.shape[1]
        seeds = torch.eye(terms, dtype=losses.dtype, device=losses.device) * self._loss_scale
        by_term = [
            output_gradients(losses, calls, seeds[term].expand_as(losses), keep_graph or term < terms - 1)
            for term in range(terms)
        ]
        return [[g for g in gradients if g is not None] for gradients in zip(*by_term, strict=True)][::-1]

    def weighted_grad(
        self, coefficients: Tensor, out: Mapping[Tensor, Tensor], done: Done = lambda _: None
    ) -> None:
        """Writes the gradient of sum(coefficients * losses) into `out[parameter]`.

        The large products come last, from the last layer down, so that each can travel while the next is made.
        """
        derived = {operand: torch.empty_like(operand) for operand in self._derived}
        targets, taped = {**out, **derived}, coefficients.to(self._dtype)
        unwritten = {rule.operand for rule, _, _ in self._products} - self._needed_whole
        if self._stacked is not None:
            self._stacked.write_weight_gradients(taped, out)
        overwritten = unwritten.union(self._stacked.weights if self._stacked else ())
        zeroed = [target for operand, target in targets.items() if operand not in overwritten]
        with torch.no_grad():
            if zeroed:
                torch._foreach_zero_(zeroed)
            self._add_small(taped, targets)
            self._write_products(taped, derived, unwritten, lambda _: None)
        pulled: dict[Tensor, Tensor] = {}
        if self._general is not None:
            pulled |= self._general.pull_back([(coefficients * self._loss_scale).to(self._loss_dtype)])
        if self._shared is not None:
            pulled |= self._shared.pull_back(list(derived.values()))
        with torch.no_grad():
            if pulled:
                torch._foreach_add_([out[parameter] for parameter in pulled], list(pulled.values()))
            self._write_products(taped, out, unwritten, done)

    def _write_products(
        self, coefficients: Tensor, out: Mapping[Tensor, Tensor], unwritten: set[Tensor], done: Done
    ) -> None:
        products = [product for product in reversed(self._products) if product[0].operand in out]
        last_rule = {rule.operand: rule for rule, _, _ in products}
        for operand in out.keys() - last_rule.keys():
            done(operand)
        spread: dict[object, list[Tensor]] = {}
        mixed_from = None  # the rules of one call follow each other, and share its gradients
        for rule, rows, gradients in products:
            first = gradients[0]
            layout = (rows, first.dtype, first.dim(), first.shape[rows.axis])
            if layout not in spread:
                spread[layout] = [spread_over(rows, term, first) for term in coefficients.unbind(1)]
            scales = spread[layout]
            write = rule.set_gradient if rule.operand in unwritten else rule.add_gradient
            unwritten.discard(rule.operand)
            if len(gradients) == 1:
                write(first, scales[0], out[rule.operand])
            else:
                if gradients is not mixed_from:
                    mixed, mixed_from = first * scales[0], gradients
                    for gradient, scale in zip(gradients[1:], scales[1:], strict=True):
                        mixed.addcmul_(gradient, scale)
                write(mixed, None, out[rule.operand])
            if rule is last_rule[rule.operand]:
                done(rule.operand)

    def _add_small(self, coefficients: Tensor, out: Mapping[Tensor, Tensor]) -> None:
        if self._small is None:
            return
        parts = (coefficients.flatten() @ self._small).split([o.numel() for o in self._small_operands])
        targets = [out[operand] for operand in self._small_operands]
        parts = [part.view_as(target) for part, target in zip(parts, targets, strict=True)]
        if len(set(self._small_operands)) == len(targets):
            torch._foreach_add_(targets, parts)
        else:  # a layer called twice: one launch would write to its gradient from two places at once
            for target, part in zip(targets, parts, strict=True):
                target.add_(part)

    def factorable_weights(self) -> set[Tensor]:
        """Finds the linear weights with so few rows, as in an MLP, that `dots` is much cheaper on `Factored` moves."""
        linear = [
            r for r, _, g in self._products if isinstance(r, LinearRule) and g[0].dtype != torch.float16
        ]
        others = {rule.operand for rule, _, _ in self._products if rule not in linear} | self._needed_whole
        chosen = [
            r for r in linear if r.operand.is_leaf and r.operand not in others and r.saving_by_factors() > 0
        ]
        is_worth_it = (
            self._device.type == "cpu" and sum(r.saving_by_factors() for r in chosen) > _WORTH_FACTORING
        )
        return {rule.operand for rule in chosen} if is_worth_it and not self.has_silent_rows else set()

    def dots(self, moves: Mapping[Tensor, Tensor | Factored]) -> Tensor:
        """Returns the dot products [N, K] with a direction. A parameter that `moves` lacks does not move."""
        direction = {parameter: move for parameter, move in moves.items() if isinstance(move, Tensor)}
        factored = {parameter: move for parameter, move in moves.items() if isinstance(move, Factored)}
        dots = torch.zeros(self._shape, dtype=self._dtype, device=self._device)
        if self._general is not None:
            dots += self._general.push_forward(direction)[0].detach() * self._loss_scale
        if self._shared is not None:
            tangents = self._shared.push_forward(direction)
            direction = {**direction, **dict(zip(self._derived, tangents, strict=True))}
        with torch.no_grad():
            self._add_taped_dots(direction, factored, dots)
        return dots

    def _add_taped_dots(
        self, direction: Mapping[Tensor, Tensor], factored: Mapping[Tensor, Factored], dots: Tensor
    ) -> None:
        row_sums: dict[tuple[Rows, int], list[Tensor]] = {}
        if self._stacked is not None:
            row_sums[self._stacked.rows, len(self._stacked.rows.owner)] = self._stacked.row_dots(direction)
        for rule, rows, gradients in self._products:
            if rule.operand in direction:
                tangent = rule.tangent(direction[rule.operand], gradients[0].dtype)
            elif rule.operand in factored and isinstance(rule, LinearRule):
                tangent = rule.factored_tangent(factored[rule.operand], gradients[0].dtype)
            else:
                continue
            sums = row_sums.setdefault((rows, tangent.shape[rows.axis]), [])
            sums += [
                row_dots(tangent, gradient, rows.axis, has_layer_kernels(tangent)) for gradient in gradients
            ]
        for (rows, size), sums in row_sums.items():
            dots += rows.collect(torch.stack(sums, dim=1).view(size, -1, dots.shape[1]).sum(1))

        if self._small is not None:
            moves = [direction[o] if o in direction else torch.zeros_like(o) for o in self._small_operands]
            small_direction = torch.cat([move.flatten() for move in moves]).to(self._dtype)
            dots += (self._small @ small_direction).view_as(dots)
