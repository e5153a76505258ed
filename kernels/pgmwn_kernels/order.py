"""Up to three pairwise order losses and their gradient in one launch, with no N x N tensor.

A program owns a few rows and meets every other row, so it writes their gradient without atomics. The last
program to finish adds up the totals, in a fixed order, and divides by the number of pairs.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

# As in pgmwn_fast/ops/order/reference.py; 0 allows all pairs.
_WITHIN_GROUPS = tl.constexpr(1)
_ACROSS_GROUPS = tl.constexpr(2)

_ROWS = 16
_BLOCK_ROWS = tl.constexpr(_ROWS)
_BLOCK_COLUMNS = tl.constexpr(64)
_BLOCK_FINISH = tl.constexpr(1024)


@triton.jit
def _sweep(
    scores: tl.tensor,
    keys: tl.tensor,
    group: tl.tensor,
    gradient: tl.tensor,
    totals: tl.tensor,
    n: tl.tensor,
    RULE: tl.constexpr,
) -> None:
    """Stores this program's rows of the raw gradient, and its loss and pairs in totals [2, programs]."""
    program = tl.program_id(0)
    rows = program * _BLOCK_ROWS + tl.arange(0, _BLOCK_ROWS)
    score = tl.load(scores + rows, rows < n, 0)[:, None]
    key = tl.load(keys + rows, rows < n, 0)[:, None]
    if RULE != 0:
        own_group = tl.load(group + rows, rows < n, 0)[:, None]

    losses = tl.zeros((_BLOCK_ROWS, _BLOCK_COLUMNS), score.dtype)
    slopes = tl.zeros((_BLOCK_ROWS, _BLOCK_COLUMNS), score.dtype)
    pairs = tl.zeros((_BLOCK_ROWS, _BLOCK_COLUMNS), tl.int32)
    for start in range(0, n, _BLOCK_COLUMNS):
        columns = start + tl.arange(0, _BLOCK_COLUMNS)
        allowed = (rows < n)[:, None] & (columns < n)[None, :]
        if RULE == _WITHIN_GROUPS:
            allowed &= own_group == tl.load(group + columns, columns < n, 0)[None, :]
        if RULE == _ACROSS_GROUPS:
            allowed &= own_group != tl.load(group + columns, columns < n, 0)[None, :]
        other_key = tl.load(keys + columns, columns < n, 0)[None, :]
        above, below = allowed & (key > other_key), allowed & (key < other_key)

        gap = score - tl.load(scores + columns, columns < n, 0)[None, :]
        tail = tl.exp(-tl.abs(gap))
        rounded = 1 + tail
        large = 1 / rounded  # sigmoid(|gap|)
        small = tail * large
        # The second term restores what rounding 1 + tail lost, which makes this log1p(tail).
        log_tail = tl.log(rounded) + (tail - (rounded - 1)) * large
        losses += tl.where(above, tl.maximum(gap, 0) + log_tail, 0)
        pairs += above.to(tl.int32)
        slopes += tl.where(above, tl.where(gap > 0, large, small), 0)
        slopes -= tl.where(below, tl.where(gap > 0, small, large), 0)

    tl.store(gradient + rows, tl.sum(slopes, 1), rows < n)
    tl.store(totals + program, tl.sum(losses.to(tl.float64)))
    tl.store(totals + tl.num_programs(0) + program, tl.sum(pairs.to(tl.float64)))


@triton.jit
def _finish(gradient: tl.tensor, totals: tl.tensor, n: tl.tensor, coefficient: tl.tensor) -> tl.tensor:
    """Scales one order's gradient and returns its term of the loss."""
    # Other programs wrote all this, so the loads bypass this processor's own cache.
    programs = tl.num_programs(0)
    losses = tl.zeros((_BLOCK_FINISH,), tl.float64)
    pairs = tl.zeros((_BLOCK_FINISH,), tl.float64)
    for start in range(0, programs, _BLOCK_FINISH):
        some = start + tl.arange(0, _BLOCK_FINISH)
        losses += tl.load(totals + some, some < programs, 0, cache_modifier=".cg")
        pairs += tl.load(totals + programs + some, some < programs, 0, cache_modifier=".cg")
    factor = coefficient / tl.maximum(tl.sum(pairs), 1)
    for start in range(0, n, _BLOCK_FINISH):
        rows = start + tl.arange(0, _BLOCK_FINISH)
        tl.store(gradient + rows, factor * tl.load(gradient + rows, rows < n, cache_modifier=".cg"), rows < n)
    return factor * tl.sum(losses)


@triton.jit(do_not_specialize=["n"])
def order_loss_kernel(
    scores: tl.tensor,
    keys: tl.tensor,
    group: tl.tensor,
    loss: tl.tensor,
    gradient: tl.tensor,
    workspace: tl.tensor,
    n: tl.tensor,
    first_coefficient: tl.float64,
    second_coefficient: tl.float64,
    third_coefficient: tl.float64,
    ORDERS: tl.constexpr,
    RULES: tl.constexpr,  # two bits per order
) -> None:
    """`workspace` is a zeroed count of finished programs, then totals [P, 2, programs]."""
    programs = tl.num_programs(0)
    for order in tl.static_range(ORDERS):
        offset, totals = order * n, workspace + 1 + 2 * order * programs
        _sweep(scores + offset, keys + offset, group, gradient + offset, totals, n, (RULES >> 2 * order) & 3)

    # One thread makes the atomic, which must follow every thread's stores.
    tl.debug_barrier()
    if tl.atomic_add(workspace, 1.0, sem="acq_rel") == programs - 1:
        total = _finish(gradient, workspace + 1, n, first_coefficient)
        if ORDERS > 1:
            total += _finish(gradient + n, workspace + 1 + 2 * programs, n, second_coefficient)
        if ORDERS > 2:
            total += _finish(gradient + 2 * n, workspace + 1 + 4 * programs, n, third_coefficient)
        tl.store(loss, total)


def order_loss(
    scores: Tensor,
    keys: Tensor,
    group: Tensor | None,
    rules: Sequence[int],
    coefficients: Sequence[float],
    loss: Tensor,
    gradient: Tensor,
) -> None:
    """Fills `loss` [] and `gradient` [P, N] from contiguous scores and keys [P, N] and group [N]."""
    orders, n = scores.shape
    programs = -(-n // _ROWS)
    workspace = scores.new_zeros(1 + 2 * orders * programs, dtype=torch.float64)
    packed_rules = sum(rule << 2 * order for order, rule in enumerate(rules))
    three_coefficients = (*coefficients, 0.0, 0.0)[:3]
    order_loss_kernel[(programs,)](
        scores, keys, group, loss, gradient, workspace, n, *three_coefficients, orders, packed_rules
    )
