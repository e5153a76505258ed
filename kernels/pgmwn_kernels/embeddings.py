"""The sum of several embedding look-ups, and rows scaled to length 1.

Each launcher returns its result, and the function that takes that result's gradient to those of the inputs.
"""

from collections.abc import Callable, Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from pgmwn_kernels.common import launch, whole_row, within

Backward = Callable[[Tensor], list[Tensor]]


@triton.jit
def embedding_sum_kernel(
    outputs: tl.tensor,
    tables: tl.tuple,
    indices: tl.tuple,
    sizes: tl.tensor,
    width: tl.tensor,
    TABLES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """An index outside its table gives NaN, which the trainer and the predictor both report."""
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tables[0].dtype.element_ty)
    for table in tl.static_range(TABLES):
        index = tl.load(indices[table] + row)
        is_valid = (index >= 0) & (index < sizes[table])
        total += tl.load(
            tables[table] + index * width + column, within(column, width, is_valid), float("nan")
        )
    tl.store(outputs + row * width + column, total, column < width)


@triton.jit
def embedding_sum_backward_kernel(
    upstream: tl.tensor,
    gradients: tl.tuple,
    indices: tl.tuple,
    sizes: tl.tensor,
    width: tl.tensor,
    TABLES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    of_row = tl.load(upstream + row * width + column, column < width, 0).to(gradients[0].dtype.element_ty)
    for table in tl.static_range(TABLES):
        index = tl.load(indices[table] + row)
        is_valid = (index >= 0) & (index < sizes[table])
        tl.atomic_add(
            gradients[table] + index * width + column, of_row, within(column, width, is_valid), "relaxed"
        )


@triton.jit
def unit_rows_kernel(
    inputs: tl.tensor,
    upstream: tl.tensor,
    results: tl.tensor,
    width: tl.tensor,
    EPSILON: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Stores each row over its length. Given `upstream`, it stores the gradient of the row instead."""
    column = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0).to(tl.int64) * width + column, column < width
    row = tl.load(inputs + at, inside, 0)
    length = tl.sqrt(tl.sum(row * row))
    divisor = tl.maximum(length, EPSILON)
    result = row / divisor
    if upstream is not None:
        of_unit = tl.load(upstream + at, inside, 0)
        along = tl.where(length >= EPSILON, tl.sum(of_unit * result), 0)
        result = (of_unit - along * result) / divisor
    tl.store(results + at, result, inside)


def embedding_sum(
    tables: Sequence[Tensor], indices: Sequence[Tensor], dtype: torch.dtype
) -> tuple[Tensor, Backward]:
    rows, width = len(indices[0]), tables[0].shape[1]
    sizes = tuple(len(table) for table in tables)
    lookups = tuple(index.contiguous() for index in indices), sizes, width, len(tables)
    outputs = tables[0].new_empty(rows, width, dtype=dtype)
    contiguous_tables = tuple(table.contiguous() for table in tables)
    launch(embedding_sum_kernel, (rows,), outputs, contiguous_tables, *lookups, **whole_row(width))

    def backward(upstream: Tensor) -> list[Tensor]:
        gradients = tables[0].new_zeros(sum(sizes), width).split(sizes)
        launch(
            embedding_sum_backward_kernel,
            (rows,),
            upstream.contiguous(),
            gradients,
            *lookups,
            **whole_row(width),
        )
        return list(gradients)

    return outputs, backward


def unit_rows(inputs: Tensor, epsilon: float) -> tuple[Tensor, Backward]:
    inputs = inputs.contiguous()
    rows, width = inputs.shape

    def run(upstream: Tensor | None) -> Tensor:
        results = torch.empty_like(inputs)
        launch(unit_rows_kernel, (rows,), inputs, upstream, results, width, epsilon, **whole_row(width))
        return results

    return run(None), lambda upstream: [run(upstream.contiguous())]
