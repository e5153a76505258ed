"""The order losses on the C++ and Triton kernels, which give the gradient along with the loss."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pgmwn_fast.ops import extension
from pgmwn_fast.ops.checks import cast
from pgmwn_fast.ops.extension import DTYPE_CODES, address
from pgmwn_fast.ops.launching import backward_needs_reference, reference_gradients, traceable
from pgmwn_fast.ops.order import reference


def _allocate(scores: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return scores.new_empty(()), torch.empty_like(scores)


@traceable("order_loss", _allocate)
def _loss_and_gradient(
    scores: Tensor,
    keys: Tensor,
    group: Tensor | None,
    rules: Sequence[int],
    coefficients: Sequence[float],
    kernel: str,
) -> tuple[Tensor, Tensor]:
    loss, gradient = _allocate(scores)
    if kernel == "triton":
        extension.triton_kernels("order").order_loss(scores, keys, group, rules, coefficients, loss, gradient)
    else:
        extension.cpu.order_loss(
            *(DTYPE_CODES[scores.dtype], DTYPE_CODES[keys.dtype], scores.shape[1]),
            *(scores.data_ptr(), keys.data_ptr(), address(group), rules, coefficients),
            *(loss.data_ptr(), gradient.data_ptr(), torch.get_num_threads()),
        )
    return loss, gradient


class _FusedOrder(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        scores: Tensor,
        keys: Tensor,
        group: Tensor | None,
        settings: tuple[Sequence[int], Sequence[float], str],
    ) -> Tensor:
        loss, gradient = _loss_and_gradient(scores, keys, group, *settings)
        ctx.save_for_backward(scores, keys, group, gradient)
        ctx.settings = settings
        return loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        scores, keys, group, gradient = ctx.saved_tensors
        if backward_needs_reference(upstream):
            rules, coefficients, _ = ctx.settings

            def loss(scores: Tensor) -> Tensor:
                return reference.order_loss(scores, keys, group, rules, coefficients)

            return *reference_gradients(loss, (scores,), upstream), None, None, None
        return gradient * upstream, None, None, None


def order_loss(
    scores: Tensor,
    keys: Tensor,
    group: Tensor | None,
    rules: Sequence[int],
    coefficients: Sequence[float],
    kernel: str,
) -> Tensor:
    """As `reference.order_loss`."""
    if keys.dtype != torch.float64:
        # Both widenings are exact, so they make and break no tie.
        keys = cast(keys, torch.float32 if keys.is_floating_point() else torch.int64)
    # Keys that need a gradient would put the loss on the graph even where the scores do not.
    keys = keys.detach() if keys.requires_grad else keys
    group = None if group is None else group.contiguous()
    settings = rules, [float(coefficient) for coefficient in coefficients], kernel
    return _FusedOrder.apply(scores.contiguous(), keys.contiguous(), group, settings)
