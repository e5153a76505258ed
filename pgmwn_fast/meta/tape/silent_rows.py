"""Leaves out of a linear layer's backward products the rows whose gradient is exactly zero.

Padding is such rows, and so is every token but the first in the last layer of a BERT classifier. Finding them reads
values, which would stall a GPU, so this is for the CPU.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pgmwn_fast.ops._encoder.products import product

_FEWEST_MULTIPLICATIONS = 2e7
_LARGEST_LIVE_SHARE = 0.85  # above it, copying the rows costs more than it saves


def is_worth_checking(inputs: Tensor, outputs: int) -> bool:
    return inputs.device.type == "cpu" and inputs.numel() * outputs >= _FEWEST_MULTIPLICATIONS


def live_rows(*gradients: Tensor) -> Tensor | None:
    """Returns the indices of the rows of [T, F] that are not zero in all `gradients`, or None if nearly all are."""
    extremes = [extreme for gradient in gradients for extreme in (gradient.amax(1), gradient.amin(1))]
    live = torch.stack(extremes).ne(0).any(0).nonzero()[:, 0]
    return live if 0 < len(live) <= _LARGEST_LIVE_SHARE * len(gradients[0]) else None


def skipping_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Computes `F.linear`. Its backward skips the silent rows where that is safe and pays."""
    is_plain = (
        weight.dim() == 2
        and inputs.dim() >= 2
        and is_worth_checking(inputs, len(weight))
        and all(
            type(part) in (Tensor, torch.nn.Parameter) and part.layout == torch.strided
            for part in (inputs, weight)
        )
        and inputs.dtype == weight.dtype
        and (bias is None or (bias.dtype, bias.shape) == (weight.dtype, weight.shape[:1]))
        and not torch.is_autocast_enabled("cpu")
        # A checkpointed block runs again outside the observer, and must then save the same tensors.
        and torch._C._autograd._top_saved_tensors_default_hooks(False) is None
    )
    if not is_plain:
        return F.linear(inputs, weight, bias)
    # The engine tells whether it needs a node, but not whether it needs a leaf.
    return SkippingLinear.apply(inputs, weight.view_as(weight), bias)


class SkippingLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        return product(inputs, weight, bias).detach()  # a view could not be changed in place

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        needs_inputs, needs_weight, needs_bias = ctx.needs_input_grad
        needs_weight = needs_weight and torch._C._will_engine_execute_node(ctx.next_functions[1][0])
        rows, gradient = inputs.flatten(0, -2), gradient.flatten(0, -2)
        is_differentiated = torch.is_grad_enabled()  # by the general path, which needs every row
        multiply: Any = F.linear if is_differentiated else product
        live = None if is_differentiated else live_rows(gradient)
        if live is not None:
            gradient = gradient.index_select(0, live)
        of_inputs = multiply(gradient, weight.T) if needs_inputs else None
        if live is not None and of_inputs is not None:
            of_inputs = rows.new_zeros(rows.shape).index_copy_(0, live, of_inputs)
        of_weight = None
        if needs_weight:
            pair = gradient.T, (rows if live is None else rows.index_select(0, live)).T
            of_weight = multiply(*pair) if weight.is_contiguous() else multiply(*pair[::-1]).T
        return (
            None if of_inputs is None else of_inputs.view(inputs.shape),
            of_weight,
            gradient.sum(0) if needs_bias else None,
        )
