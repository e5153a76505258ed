"""Sums over packed rows: per sample, per row and over loss terms. No atomics are used, so each repeats to the bit.

Row t of a contiguous matrix [T, F] belongs to the sample `owner[t]`. An owner of N or more marks a filler row.
"""

from collections.abc import Callable, Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from pgmwn_kernels.common import launch, sum_dtype, widened, within

_SCAN = tl.constexpr(1024)
_BLOCK = 2048


@triton.jit(do_not_specialize=["rows"])
def sample_sums_kernel(
    values: tl.tensor,
    owner: tl.tensor,
    sums: tl.tensor,
    counts: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Adds up each sample's rows. Given `counts`, it stores their number there, and takes their mean."""
    sample = tl.program_id(0)
    start, end = 0, rows
    if owner is not None:  # a sample's rows usually lie together, so find them before reading any
        start, end = rows, 0
        for offset in range(0, rows, _SCAN):
            scanned = offset + tl.arange(0, _SCAN)
            is_found = tl.load(owner + scanned, scanned < rows, -1) == sample
            start = tl.minimum(start, tl.min(tl.where(is_found, scanned, rows)))
            end = tl.maximum(end, tl.max(tl.where(is_found, scanned + 1, 0)))

    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    totals = tl.zeros((ROWS, COLUMNS), sums.dtype.element_ty)
    found = tl.zeros((ROWS,), tl.int32)
    for first in range(start, end, ROWS):
        row = first + tl.arange(0, ROWS)
        is_own = row < end
        if owner is not None:
            is_own &= tl.load(owner + row, row < end, -1) == sample
        at = row.to(tl.int64)[:, None] * width + column[None, :]
        totals += widened(tl.load(values + at, is_own[:, None] & (column < width)[None, :], 0))
        found += is_own.to(tl.int32)
    total = tl.sum(totals, 0)
    if counts is not None:
        total /= tl.sum(found)
        tl.store(counts + sample, tl.sum(found))
    tl.store(sums + sample.to(tl.int64) * width + column, total, column < width)


@triton.jit(do_not_specialize=["samples"])
def mean_pool_backward_kernel(
    upstream: tl.tensor,
    owner: tl.tensor,
    counts: tl.tensor,
    gradient: tl.tensor,
    samples: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    sample = tl.load(owner + row)
    of_mean = tl.load(upstream + sample * width + column, within(column, width, sample < samples), 0)
    tl.store(
        gradient + row * width + column,
        of_mean / tl.load(counts + sample, sample < samples, 1),
        column < width,
    )


@triton.jit
def row_dots_kernel(
    left: tl.tensor, right: tl.tensor, dots: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    totals = tl.zeros((BLOCK,), dots.dtype.element_ty)
    for first in range(0, width, BLOCK):
        column = first + tl.arange(0, BLOCK)
        at, inside = row * width + column, column < width
        totals += widened(tl.load(left + at, inside, 0)) * widened(tl.load(right + at, inside, 0))
    tl.store(dots + row, tl.sum(totals))


@triton.jit(do_not_specialize=["samples"])
def mix_terms_kernel(
    mixed: tl.tensor,
    terms: tl.tuple,
    owner: tl.tensor,
    coefficients: tl.tensor,
    samples: tl.tensor,
    width: tl.tensor,
    TERMS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at, sample = row * width + column, tl.load(owner + row)
    total = tl.zeros((BLOCK,), coefficients.dtype.element_ty)
    for term in tl.static_range(TERMS):
        coefficient = tl.load(coefficients + sample * TERMS + term, sample < samples, 0)
        total += coefficient * widened(tl.load(terms[term] + at, column < width, 0))
    tl.store(mixed + at, total, column < width)


def _launch_sums(values: Tensor, owner: Tensor | None, sums: Tensor, counts: Tensor | None) -> None:
    # One sample has all the rows and few programs, so its tiles are tall and narrow.
    rows, columns = (128, 64) if owner is None else (16, 512)
    grid = len(sums), triton.cdiv(values.shape[1], columns)
    launch(sample_sums_kernel, grid, values, owner, sums, counts, *values.shape, rows, columns)


def sample_sums(values: Tensor, owner: Tensor | None, sums: Tensor) -> None:
    _launch_sums(values, owner, sums, None)


def mean_pool(states: Tensor, owner: Tensor, samples: int) -> tuple[Tensor, Callable[[Tensor], list[Tensor]]]:
    """Returns each sample's mean row [N, F], and the function that takes its gradient to that of `states`."""
    (rows, width), dtype = states.shape, states.dtype
    means = states.new_empty(samples, width, dtype=sum_dtype(states))
    counts = states.new_empty(samples, dtype=torch.int32)
    _launch_sums(states.contiguous(), owner, means, counts)

    def backward(upstream: Tensor) -> list[Tensor]:
        gradient, block = upstream.new_empty(rows, width, dtype=dtype), 512
        grid = rows, triton.cdiv(width, block)
        launch(
            mean_pool_backward_kernel,
            grid,
            upstream.contiguous(),
            owner,
            counts,
            gradient,
            samples,
            width,
            block,
        )
        return [gradient]

    return means, backward


def row_dots(left: Tensor, right: Tensor, dots: Tensor) -> None:
    launch(row_dots_kernel, (len(left),), left, right, dots, left.numel() // len(left), _BLOCK)


def mix_terms(terms: Sequence[Tensor], owner: Tensor, coefficients: Tensor) -> Tensor:
    mixed = torch.empty_like(terms[0])
    rows, width = mixed.shape
    grid = rows, triton.cdiv(width, _BLOCK)
    arguments = tuple(terms), owner, coefficients.contiguous(), len(coefficients), width, len(terms), _BLOCK
    launch(mix_terms_kernel, grid, mixed, *arguments)
    return mixed
