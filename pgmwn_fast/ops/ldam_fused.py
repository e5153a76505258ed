"""Weighted LDAM on the C++ and CUDA kernels."""

from typing import Any

import torch
from torch import Tensor

from . import extension, reference
from .extension import DTYPE_CODES, address
from .launching import backward_needs_reference, reference_gradients, traceable

# Matches `Reduction` in csrc/ldam.h.
_REDUCTIONS = {"none": 0, "sum": 1, "mean": 2}


def _module_and_executor(logits: Tensor) -> tuple[Any, int]:
    if logits.is_cuda:
        return extension.cuda, torch._C._cuda_getCurrentRawStream(logits.get_device())
    return extension.cpu, torch.get_num_threads()


def _batch(
    logits: Tensor,
    target: Tensor,
    margins: Tensor,
    weight: Tensor | None,
    saved: Tensor,
    scale: float,
    smoothing: float,
    reduction: str,
) -> tuple[float, ...]:
    """The fields of `LdamBatch`."""
    addresses = logits.data_ptr(), target.data_ptr(), margins.data_ptr(), address(weight), saved.data_ptr()
    return DTYPE_CODES[logits.dtype], *logits.shape, *addresses, scale, smoothing, _REDUCTIONS[reduction]


def _allocate_forward(
    logits: Tensor, target: Tensor, margins: Tensor, weight: Tensor | None, reduction: str, *_: float
) -> tuple[Tensor, Tensor]:
    """The loss, and an `LdamRow` for each row."""
    rows = logits.shape[0]
    return margins.new_empty((rows,) if reduction == "none" else ()), margins.new_empty(rows, 4)


@traceable("ldam_forward", _allocate_forward)
def _forward(
    logits: Tensor,
    target: Tensor,
    margins: Tensor,
    weight: Tensor | None,
    reduction: str,
    scale: float,
    smoothing: float,
) -> tuple[Tensor, Tensor]:
    loss, saved = _allocate_forward(logits, target, margins, weight, reduction)
    module, executor = _module_and_executor(logits)
    batch = _batch(logits, target, margins, weight, saved, scale, smoothing, reduction)
    module.ldam_forward(batch, loss.data_ptr(), executor)
    return loss, saved


def _allocate_backward(
    upstream: Tensor, wants_logits: bool, wants_weight: bool, logits: Tensor, *_: object
) -> list[Tensor]:
    """The wanted gradients only: a custom op cannot return None."""
    gradients = [torch.empty_like(logits)] if wants_logits else []
    return [*gradients, upstream.new_empty(logits.shape[0])] if wants_weight else gradients


@traceable("ldam_backward", _allocate_backward)
def _backward(
    upstream: Tensor,
    wants_logits: bool,
    wants_weight: bool,
    logits: Tensor,
    target: Tensor,
    margins: Tensor,
    weight: Tensor | None,
    saved: Tensor,
    reduction: str,
    scale: float,
    smoothing: float,
) -> list[Tensor]:
    gradients = _allocate_backward(upstream, wants_logits, wants_weight, logits)
    module, executor = _module_and_executor(logits)
    module.ldam_backward(
        _batch(logits, target, margins, weight, saved, scale, smoothing, reduction),
        upstream.data_ptr(),
        upstream.stride(0) if reduction == "none" else 0,
        gradients[0].data_ptr() if wants_logits else 0,
        gradients[-1].data_ptr() if wants_weight else 0,
        executor,
    )
    return gradients


class _FusedLdam(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        weight: Tensor | None,
        target: Tensor,
        margins: Tensor,
        settings: tuple[str, float, float],
    ) -> Tensor:
        loss, saved = _forward(logits, target, margins, weight, *settings)
        ctx.save_for_backward(logits, target, margins, weight, saved)
        ctx.settings = settings
        return loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors
        if backward_needs_reference(upstream):
            logits, target, margins, weight, _ = tensors
            reduction, scale, smoothing = ctx.settings

            def loss(logits: Tensor, weight: Tensor | None) -> Tensor:
                return reference.ldam_loss(logits, target, margins, weight, scale, smoothing, reduction)

            return *reference_gradients(loss, (logits, weight), upstream), None, None, None
        wants_logits, wants_weight = ctx.needs_input_grad[:2]
        gradients = _backward(upstream, wants_logits, wants_weight, *tensors, *ctx.settings)
        return (
            gradients[0] if wants_logits else None,
            gradients[-1] if wants_weight else None,
            None,
            None,
            None,
        )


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
