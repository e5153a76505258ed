"""Nearest category on the CPU: torch's BLAS multiplies a block at a time, and C++ keeps the maxima.

`forward` and `backward` take the arguments of their namesakes in `pgmwn_kernels.nearest`.
"""

import torch
from torch import Tensor

from pgmwn_fast.ops import extension
from pgmwn_fast.ops.extension import DTYPE_CODES, address

_BLOCK_WIDTH = 2048
_MIN_HEIGHT, _MAX_HEIGHT = 128, 1024


def _block_height(categories: int) -> int:
    """Low blocks repeat fewer products along the diagonal; tall ones multiply faster."""
    return min(max(categories // 8 // _MIN_HEIGHT * _MIN_HEIGHT, _MIN_HEIGHT), _MAX_HEIGHT)


def forward(table: Tensor, norms: Tensor, rows: Tensor | None, distance: Tensor, nearest: Tensor) -> None:
    (categories, width), queries = table.shape, distance.shape[0]
    dtype, threads = DTYPE_CODES[table.dtype], torch.get_num_threads()
    height = _block_height(categories) if rows is None else _MAX_HEIGHT
    buffer = table.new_empty(min(height, queries) * min(_BLOCK_WIDTH, categories))
    # Until the last call, `distance` holds each query's best score.
    distance.fill_(-torch.inf)
    nearest.fill_(-1)
    for first in range(0, queries, height):
        end = first + height
        # When every category is a query, a product serves both its row and its column, which halves the work.
        block = table[first:end] if rows is None else table.index_select(0, rows[first:end])
        columns_from, mirror_from = (first, end) if rows is None else (0, categories)
        for column in range(columns_from, categories, _BLOCK_WIDTH):
            candidates = table[column : column + _BLOCK_WIDTH]
            shape = block.shape[0], candidates.shape[0]
            # With `out`, autocast leaves the product alone.
            torch.mm(block, candidates.T, out=buffer.as_strided(shape, (shape[1], 1)))
            extension.cpu.nearest_fold(
                *(dtype, buffer.data_ptr(), *shape, first, column, mirror_from),
                *map(address, (rows, norms, distance, nearest)),
                threads,
            )
    tensors = table, norms, rows, nearest, distance
    extension.cpu.nearest_finish(dtype, queries, width, *map(address, tensors), threads)


def backward(
    table: Tensor,
    norms: Tensor,
    rows: Tensor | None,
    nearest: Tensor,
    distance: Tensor,
    upstream: Tensor,
    gradient: Tensor,
) -> None:
    categories, width = table.shape
    extension.cpu.nearest_backward(
        *(DTYPE_CODES[table.dtype], categories, nearest.shape[0], width),
        *map(address, (table, norms, rows, nearest, distance, upstream, gradient)),
        torch.get_num_threads(),
    )
