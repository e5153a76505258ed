"""Calls the C++ and CUDA LDAM kernels. Tensors are contiguous, and `saved` holds an `LdamRow` per row."""

from typing import Any

import torch
from torch import Tensor

from pgmwn_fast.ops import extension
from pgmwn_fast.ops.extension import DTYPE_CODES, address
from pgmwn_fast.ops.launching import traceable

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
    reduction: str,
    scale: float,
    smoothing: float,
) -> tuple[float, ...]:
    """The fields of `LdamBatch`."""
    addresses = logits.data_ptr(), target.data_ptr(), margins.data_ptr(), address(weight), saved.data_ptr()
    return DTYPE_CODES[logits.dtype], *logits.shape, *addresses, scale, smoothing, _REDUCTIONS[reduction]


def _allocate_forward(
    logits: Tensor, target: Tensor, margins: Tensor, weight: Tensor | None, reduction: str, *_: float
) -> tuple[Tensor, Tensor]:
    rows = logits.shape[0]
    return margins.new_empty((rows,) if reduction == "none" else ()), margins.new_empty(rows, 4)


@traceable("ldam_forward", _allocate_forward)
def forward(
    logits: Tensor,
    target: Tensor,
    margins: Tensor,
    weight: Tensor | None,
    reduction: str,
    scale: float,
    smoothing: float,
) -> tuple[Tensor, Tensor]:
    """The loss and `saved`."""
    loss, saved = _allocate_forward(logits, target, margins, weight, reduction)
    module, executor = _module_and_executor(logits)
    batch = _batch(logits, target, margins, weight, saved, reduction, scale, smoothing)
    module.ldam_forward(batch, loss.data_ptr(), executor)
    return loss, saved


def _allocate_backward(
    upstream: Tensor, direction: Tensor | None, wants_logits: bool, logits: Tensor, *_: object
) -> list[Tensor]:
    rows = logits.shape[0]
    per_row = [upstream.new_empty(rows) for _ in range(1 if direction is None else 2)]
    return [torch.empty_like(logits) if wants_logits else logits.new_empty(0), *per_row]


@traceable("ldam_backward", _allocate_backward)
def backward(
    upstream: Tensor,
    direction: Tensor | None,
    wants_logits: bool,
    logits: Tensor,
    target: Tensor,
    margins: Tensor,
    weight: Tensor | None,
    saved: Tensor,
    reduction: str,
    scale: float,
    smoothing: float,
) -> list[Tensor]:
    """The gradients of the logits (empty unless wanted) and the weight.

    Given a `direction` [N, C], they are those of <direction, the logits' gradient> instead, followed by each
    row's share of the gradient of `upstream`.
    """
    gradients = _allocate_backward(upstream, direction, wants_logits, logits)
    outputs = [gradients[0].data_ptr() if wants_logits else 0, *map(address, gradients[1:])]
    module, executor = _module_and_executor(logits)
    batch = _batch(logits, target, margins, weight, saved, reduction, scale, smoothing)
    strided_upstream = upstream.data_ptr(), upstream.stride(0) if reduction == "none" else 0
    if direction is None:
        module.ldam_backward(batch, *strided_upstream, *outputs, executor)
    else:
        module.ldam_curvature(batch, *strided_upstream, direction.data_ptr(), *outputs, executor)
    return gradients
