"""Each category's nearest neighbour by cosine, with no C x C tensor.

table is [C, D] and norms its rows' lengths [C]. The R queries are the categories in `rows` [R], already
checked, or all C if that is None. All tensors are contiguous.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor


class Tiling(NamedTuple):
    queries: int
    candidates: int
    depth: int
    warps: int
    stages: int


# Small tiles spread a small search over the GPU; large ones feed the tensor cores.
SMALL_TILES = Tiling(32, 32, 64, warps=4, stages=3)
LARGE_TILES = Tiling(128, 128, 32, warps=8, stages=3)
_LARGE_FROM_PRODUCTS = 1 << 21

# Candidates are split among programs until there are about this many programs.
_PROGRAMS = 2048
_SPLITS = 64
_MAX_SPLITS = tl.constexpr(_SPLITS)

_WIDTH = 1024
_BLOCK_WIDTH = tl.constexpr(_WIDTH)
_BLOCK_SCAN = tl.constexpr(1024)


@triton.jit
def _category_of(rows: tl.tensor, query: tl.tensor) -> tl.tensor:
    return query.to(tl.int64) if rows is None else tl.load(rows + query)


@triton.jit
def _nonzero(norm: tl.tensor) -> tl.tensor:
    """A zero vector's products are 0, and so are its cosines."""
    return tl.where(norm == 0, 1, norm)


@triton.jit(do_not_specialize=["categories", "queries"])
def search_kernel(
    table: tl.tensor,
    norms: tl.tensor,
    rows: tl.tensor,
    finalists: tl.tensor,
    categories: tl.tensor,
    queries: tl.tensor,
    width: tl.tensor,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_CANDIDATES: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
) -> None:
    """Writes each query's best (score, index) in one split of the candidates to finalists [R, splits, 2]."""
    split, splits = tl.program_id(1), tl.num_programs(1)
    real = norms.dtype.element_ty
    # Three TF32 products give float32's accuracy on the tensor cores.
    precision: tl.constexpr = "tf32x3" if table.dtype.element_ty == tl.float32 else "ieee"
    # Indices past the end repeat the last one, which changes no maximum and needs no mask.
    query = tl.minimum(tl.program_id(0) * BLOCK_QUERIES + tl.arange(0, BLOCK_QUERIES), queries - 1)
    own = _category_of(rows, query)

    best = tl.full((BLOCK_QUERIES,), -float("inf"), real)
    # What a query keeps if it meets only NaN.
    best_index = (own == 0).to(tl.int32)
    for start in range(split * BLOCK_CANDIDATES, categories, splits * BLOCK_CANDIDATES):
        candidate = tl.minimum(start + tl.arange(0, BLOCK_CANDIDATES), categories - 1)
        products = tl.zeros((BLOCK_QUERIES, BLOCK_CANDIDATES), real)
        for offset in range(0, width, BLOCK_DEPTH):
            depth = offset + tl.arange(0, BLOCK_DEPTH)
            left = tl.load(table + own[:, None] * width + depth[None, :], depth[None, :] < width, 0)
            right = tl.load(
                table + candidate.to(tl.int64)[None, :] * width + depth[:, None], depth[:, None] < width, 0
            )
            products = tl.dot(left, right, products, input_precision=precision, out_dtype=real)
        # The query's own norm changes no order.
        score = products * (1 / _nonzero(tl.load(norms + candidate)))[None, :]
        score = tl.where((own[:, None] != candidate[None, :]) & (score == score), score, -float("inf"))
        tile_best = tl.max(score, 1)
        tile_index = tl.min(tl.where(score == tile_best[:, None], candidate[None, :], categories), 1)
        best_index = tl.where(tile_best > best, tile_index, best_index)
        best = tl.maximum(best, tile_best)

    slot = finalists + 2 * (query.to(tl.int64) * splits + split)
    tl.store(slot, best)
    tl.store(slot + 1, best_index)


@triton.jit(do_not_specialize=["splits"])
def finish_kernel(
    table: tl.tensor,
    norms: tl.tensor,
    rows: tl.tensor,
    finalists: tl.tensor,
    distance: tl.tensor,
    nearest: tl.tensor,
    splits: tl.tensor,
    width: tl.tensor,
) -> None:
    """Picks a query's winner and recomputes its cosine, in a way that gives (a, b) and (b, a) equal bits."""
    query = tl.program_id(0).to(tl.int64)
    slot = finalists + 2 * (query * splits + tl.minimum(tl.arange(0, _MAX_SPLITS), splits - 1))
    score = tl.load(slot)
    other = tl.min(tl.where(score == tl.max(score), tl.load(slot + 1), float("inf"))).to(tl.int64)
    own = _category_of(rows, query)

    products = tl.zeros((_BLOCK_WIDTH,), norms.dtype.element_ty)
    for offset in range(0, width, _BLOCK_WIDTH):
        depth = offset + tl.arange(0, _BLOCK_WIDTH)
        left = tl.load(table + own * width + depth, depth < width, 0).to(products.dtype)
        products += left * tl.load(table + other * width + depth, depth < width, 0).to(products.dtype)
    tl.store(distance + query, -tl.sum(products) / _nonzero(tl.load(norms + own) * tl.load(norms + other)))
    tl.store(nearest + query, other)


@triton.jit(do_not_specialize=["queries"])
def backward_kernel(
    table: tl.tensor,
    norms: tl.tensor,
    rows: tl.tensor,
    nearest: tl.tensor,
    distance: tl.tensor,
    upstream: tl.tensor,
    gradient: tl.tensor,
    queries: tl.tensor,
    width: tl.tensor,
) -> None:
    """A program owns a category's gradient and scans for the queries that touch it: no atomics."""
    own = tl.program_id(0).to(tl.int64)
    depth = tl.program_id(1) * _BLOCK_WIDTH + tl.arange(0, _BLOCK_WIDTH)
    norm = tl.load(norms + own)
    own_unit = tl.load(table + own * width + depth, depth < width, 0).to(norm.dtype) / _nonzero(norm)

    total = tl.zeros((_BLOCK_WIDTH,), norm.dtype)
    for start in range(0, queries, _BLOCK_SCAN):
        scanned = tl.minimum(start + tl.arange(0, _BLOCK_SCAN), queries - 1)
        touches = (_category_of(rows, scanned) == own) | (tl.load(nearest + scanned) == own)
        query = tl.min(tl.where(touches, scanned, queries))
        while query < queries:
            other = _category_of(rows, query) + tl.load(nearest + query) - own
            other_row = tl.load(table + other * width + depth, depth < width, 0).to(norm.dtype)
            other_unit = other_row / _nonzero(tl.load(norms + other))
            total -= tl.load(upstream + query) * (other_unit + tl.load(distance + query) * own_unit)
            query = tl.min(tl.where(touches & (scanned > query), scanned, queries))
    tl.store(gradient + own * width + depth, tl.where(norm == 0, 0, total / _nonzero(norm)), depth < width)


def forward(table: Tensor, norms: Tensor, rows: Tensor | None, distance: Tensor, nearest: Tensor) -> None:
    """Fills `distance` and `nearest` [R]."""
    (categories, width), queries = table.shape, distance.shape[0]
    is_large = queries >= LARGE_TILES.queries and queries * categories >= _LARGE_FROM_PRODUCTS
    # Large float64 tiles would not fit in shared memory.
    tiling = LARGE_TILES if is_large and table.dtype != torch.float64 else SMALL_TILES
    blocks = -(-queries // tiling.queries)
    splits = min(-(-categories // tiling.candidates), -(-_PROGRAMS // blocks), _SPLITS)
    # float64 holds a score and an index alike exactly.
    finalists = table.new_empty((queries, splits, 2), dtype=torch.float64)
    search_kernel[(blocks, splits)](
        *(table, norms, rows, finalists, categories, queries, width),
        *(tiling.queries, tiling.candidates, tiling.depth),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    finish_kernel[(queries,)](table, norms, rows, finalists, distance, nearest, splits, width)


def backward(
    table: Tensor,
    norms: Tensor,
    rows: Tensor | None,
    nearest: Tensor,
    distance: Tensor,
    upstream: Tensor,
    gradient: Tensor,
) -> None:
    """Fills `gradient` [C, D] from `upstream` [R]."""
    categories, width = table.shape
    backward_kernel[(categories, -(-width // _WIDTH))](
        table, norms, rows, nearest, distance, upstream, gradient, nearest.shape[0], width
    )
