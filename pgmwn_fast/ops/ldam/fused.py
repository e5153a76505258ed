"""Autograd for the LDAM kernels, to second order: a meta-learning loop differentiates this loss twice."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from pgmwn_fast.ops.dispatch import kernels_can_read
from pgmwn_fast.ops.launching import backward_needs_reference, reference_gradients
from pgmwn_fast.ops.ldam import launch, reference

# reduction, scale, smoothing
Settings = tuple[str, float, float]


def _reference_loss(target: Tensor, margins: Tensor, settings: Settings) -> Callable[..., Tensor]:
    reduction, scale, smoothing = settings
    return lambda logits, weight: reference.ldam_loss(
        logits, target, margins, weight, scale, smoothing, reduction
    )


def _gradients(
    settings: Settings, wanted: Sequence[bool], upstream: Tensor, *tensors: Any
) -> tuple[Tensor | None, Tensor | None]:
    of_logits, of_weight = launch.backward(upstream, None, wanted[0], *tensors + settings)
    return of_logits if wanted[0] else None, of_weight if wanted[1] else None


class _FusedLdam(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, weight: Tensor | None, target: Tensor, margins: Tensor, settings: Settings
    ) -> Tensor:
        loss, saved = launch.forward(logits, target, margins, weight, *settings)
        ctx.save_for_backward(logits, target, margins, weight, saved)
        ctx.settings = settings
        return loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        logits, target, margins, weight, _ = tensors = ctx.saved_tensors
        if not backward_needs_reference(upstream):
            gradients: Sequence = _gradients(ctx.settings, ctx.needs_input_grad, upstream, *tensors)
        elif kernels_can_read(upstream):
            gradients = _FusedLdamGradients.apply(ctx.settings, ctx.needs_input_grad, upstream, *tensors)
        else:
            gradients = reference_gradients(
                _reference_loss(target, margins, ctx.settings), (logits, weight), upstream
            )
        return *gradients, None, None, None


class _FusedLdamGradients(torch.autograd.Function):
    """The backward pass as a node of the graph, under `create_graph=True`."""

    @staticmethod
    def forward(
        ctx: Any, settings: Settings, wanted: Sequence[bool], *tensors: Any
    ) -> tuple[Tensor | None, ...]:
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        ctx.settings = settings
        return _gradients(settings, wanted, *tensors)

    @staticmethod
    def backward(
        ctx: Any, direction: Tensor | None, weight_direction: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        upstream, *tensors = ctx.saved_tensors
        logits, target, margins, weight, _ = tensors
        of_upstream: Tensor | None
        of_logits: Tensor | None
        if direction is not None and weight_direction is None and not backward_needs_reference(direction):
            results = launch.backward(upstream, direction.contiguous(), True, *tensors, *ctx.settings)
            of_logits, of_weight = results[0], None if weight is None else results[1]
            of_upstream = results[2].sum_to_size(upstream.shape) if upstream.requires_grad else None
        else:

            def first_order(upstream: Tensor, *inputs: Tensor | None) -> list[Tensor | None]:
                return reference_gradients(_reference_loss(target, margins, ctx.settings), inputs, upstream)

            of_upstream, of_logits, of_weight = reference_gradients(
                first_order, (upstream, logits, weight), direction, weight_direction
            )
        return None, None, of_upstream, of_logits, None, None, of_weight, None


def ldam_loss(
    logits: Tensor,
    target: Tensor,
    margins: Tensor,
    weight: Tensor | None,
    scale: float,
    smoothing: float,
    reduction: str,
) -> Tensor:
    """As `reference.ldam_loss`, for margins that need no gradient."""
    if logits.dtype == torch.float16 and not logits.is_cuda:
        logits = logits.float()
    weight = None if weight is None else weight.contiguous()
    settings = reduction, float(scale), float(smoothing)
    return _FusedLdam.apply(logits.contiguous(), weight, target.contiguous(), margins.contiguous(), settings)
