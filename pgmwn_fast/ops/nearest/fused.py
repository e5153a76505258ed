"""Nearest category on the C++ and Triton kernels."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from pgmwn_fast.ops.checks import cast, compute_dtype
from pgmwn_fast.ops.extension import triton_kernels
from pgmwn_fast.ops.launching import backward_needs_reference, reference_gradients, traceable
from pgmwn_fast.ops.nearest import cpu, reference


def _passes(kernel: str) -> ModuleType:
    return triton_kernels("nearest") if kernel == "triton" else cpu


def _allocate_forward(table: Tensor, rows: Tensor | None, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    """Distances [R], indices [R] and norms [C]."""
    dtype = compute_dtype("embeddings", table)
    queries = (table if rows is None else rows).shape[0]
    return (
        table.new_empty(queries, dtype=dtype),
        table.new_empty(queries, dtype=torch.int64),
        table.new_empty(table.shape[0], dtype=dtype),
    )


@traceable("nearest_forward", _allocate_forward)
def _forward(table: Tensor, rows: Tensor | None, kernel: str) -> tuple[Tensor, Tensor, Tensor]:
    distance, nearest, norms = _allocate_forward(table, rows)
    torch.linalg.vector_norm(table, dim=1, dtype=norms.dtype, out=norms)
    if rows is not None:
        # Only for torch's range check (a device assert on CUDA), which the kernels rely on.
        torch.index_select(norms, 0, rows, out=distance)
    _passes(kernel).forward(table, norms, rows, distance, nearest)
    return distance, nearest, norms


def _allocate_backward(table: Tensor, *_: object) -> Tensor:
    return torch.empty_like(table)


@traceable("nearest_backward", _allocate_backward)
def _backward(
    table: Tensor,
    norms: Tensor,
    rows: Tensor | None,
    nearest: Tensor,
    distance: Tensor,
    upstream: Tensor,
    kernel: str,
) -> Tensor:
    gradient = _allocate_backward(table)
    _passes(kernel).backward(table, norms, rows, nearest, distance, upstream.contiguous(), gradient)
    return gradient


class _FusedNearest(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, rows: Tensor | None, kernel: str) -> tuple[Tensor, Tensor]:
        distance, nearest, norms = _forward(table, rows, kernel)
        ctx.save_for_backward(table, norms, rows, nearest, distance)
        ctx.kernel = kernel
        return distance, nearest

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        table, norms, rows, nearest, distance = ctx.saved_tensors
        if backward_needs_reference(upstream):

            def distances(table: Tensor) -> Tensor:
                return reference.pair_distance(table, reference.queried(table, rows), nearest)

            return *reference_gradients(distances, (table,), upstream), None, None
        return _backward(table, norms, rows, nearest, distance, upstream, ctx.kernel), None, None


def nearest_distance(embeddings: Tensor, rows: Tensor | None, kernel: str) -> tuple[Tensor, Tensor]:
    """Distances and indices, for two or more categories and at least one query."""
    if not embeddings.is_cuda:
        # BLAS would round 16-bit products to 16 bits, and pick wrong neighbours.
        embeddings = cast(embeddings, compute_dtype("embeddings", embeddings))
    return _FusedNearest.apply(embeddings.contiguous(), None if rows is None else rows.contiguous(), kernel)
