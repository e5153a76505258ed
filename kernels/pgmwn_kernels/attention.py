"""Self-attention over short sequences that lie end to end. The launchers mirror `pgmwn_fast.ops._encoder.cpu`.

qkv is [T, 3, heads, head_width], and a sequence begins at each 0 of positions [T]. A program takes a block of
tokens, whichever sequences they belong to, so no shape or launch depends on the sequences' lengths.
Dropout's `noise` is [T keys, heads, the query's position]. All tensors are contiguous.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from pgmwn_kernels.common import dot, dropped, launch, sum_dtype, widened

_SCAN = tl.constexpr(64)


@triton.jit
def _span(positions: tl.tensor, tokens: tl.tensor, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns the range of the sequences that this program's tokens belong to."""
    first = tl.program_id(0) * BLOCK
    end = tl.minimum(first + BLOCK, tokens)
    advance = tl.full((), _SCAN, tl.int32)
    while advance == _SCAN:
        ahead = tl.arange(0, _SCAN)
        begins = tl.load(positions + end + ahead, end + ahead < tokens, 0) == 0
        advance = tl.min(tl.where(begins, ahead, _SCAN))
        end += advance
    return first - tl.load(positions + first).to(tl.int32), end


@triton.jit
def _tokens_from(
    first: tl.tensor, positions: tl.tensor, end: tl.tensor, BLOCK: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Returns a block's tokens and their positions. A token past `end` counts as a sequence of its own."""
    token = first + tl.arange(0, BLOCK)
    return token, tl.load(positions + token, token < end, 0).to(tl.int32)


@triton.jit
def _head_at(
    token: tl.tensor,
    part: tl.constexpr,
    PARTS: tl.constexpr,
    end: tl.tensor,
    HEAD_WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the offsets and the mask of this program's head in a tensor [T, PARTS, heads, HEAD_WIDTH]."""
    channel = tl.arange(0, CHANNELS)[None, :]
    head = (token.to(tl.int64)[:, None] * PARTS + part) * tl.num_programs(1) + tl.program_id(1)
    return head * HEAD_WIDTH + channel, (token[:, None] < end) & (channel < HEAD_WIDTH)


@triton.jit
def _load_head(
    tensor: tl.tensor,
    token: tl.tensor,
    part: tl.constexpr,
    PARTS: tl.constexpr,
    end: tl.tensor,
    HEAD_WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> tl.tensor:
    at, mask = _head_at(token, part, PARTS, end, HEAD_WIDTH, CHANNELS)
    return tl.load(tensor + at, mask, 0)


@triton.jit
def _per_head(token: tl.tensor) -> tl.tensor:
    """Returns the offsets of this program's head in a tensor [T, heads]."""
    return token.to(tl.int64) * tl.num_programs(1) + tl.program_id(1)


@triton.jit(do_not_specialize=["tokens", "noise_width"])
def attention_kernel(
    qkv: tl.tensor,
    positions: tl.tensor,
    noise: tl.tensor,
    outputs: tl.tensor,
    log_sums: tl.tensor,
    tokens: tl.tensor,
    noise_width: tl.tensor,
    THRESHOLD: tl.constexpr,
    HEAD_WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    start, end = _span(positions, tokens, BLOCK)
    query, position = _tokens_from(tl.program_id(0) * BLOCK, positions, end, BLOCK)
    queries = _load_head(qkv, query, 0, 3, end, HEAD_WIDTH, CHANNELS)

    # The softmax is taken online. Its maximum starts finite, since a block may hold none of a query's keys.
    real = log_sums.dtype.element_ty
    largest = tl.full((BLOCK,), -1e30, real)
    total = tl.zeros((BLOCK,), real)
    attended = tl.zeros((BLOCK, CHANNELS), real)
    for first in range(start, end, BLOCK):
        key, key_position = _tokens_from(first, positions, end, BLOCK)
        allowed = ((query - position)[:, None] == (key - key_position)[None, :]) & (key < end)[None, :]
        keys = _load_head(qkv, key, 1, 3, end, HEAD_WIDTH, CHANNELS)
        scores = tl.where(allowed, dot(queries, tl.trans(keys)) * HEAD_WIDTH**-0.5, -float("inf"))
        new_largest = tl.maximum(largest, tl.max(scores, 1))
        shares = tl.exp(scores - new_largest[:, None])
        rescale = tl.exp(largest - new_largest)
        largest = new_largest
        total = total * rescale + tl.sum(shares, 1)
        noise_at = _per_head(key)[None, :] * noise_width + position[:, None]
        shares = dropped(shares, noise, noise_at, allowed, THRESHOLD)
        attended = attended * rescale[:, None] + dot(
            shares, _load_head(qkv, key, 2, 3, end, HEAD_WIDTH, CHANNELS)
        )

    total = tl.where(query < end, total, 1)
    at, mask = _head_at(query, 0, 1, end, HEAD_WIDTH, CHANNELS)
    tl.store(outputs + at, attended / total[:, None], mask)
    tl.store(log_sums + _per_head(query), largest + tl.log(total), query < end)


@triton.jit(do_not_specialize=["tokens", "noise_width"])
def attention_backward_kernel(
    qkv: tl.tensor,
    positions: tl.tensor,
    noise: tl.tensor,
    outputs: tl.tensor,
    log_sums: tl.tensor,
    upstream: tl.tensor,
    gradient: tl.tensor,
    tokens: tl.tensor,
    noise_width: tl.tensor,
    THRESHOLD: tl.constexpr,
    HEAD_WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Two programs share a block: one takes its tokens as queries and one as keys, so neither needs atomics."""
    start, end = _span(positions, tokens, BLOCK)
    own = tl.program_id(0) * BLOCK
    takes_queries = tl.program_id(2) == 0
    of_own = tl.zeros((BLOCK, CHANNELS), log_sums.dtype.element_ty)  # of the queries, or of the keys
    of_values = tl.zeros((BLOCK, CHANNELS), log_sums.dtype.element_ty)
    for other in range(start, end, BLOCK):
        query, position = _tokens_from(tl.where(takes_queries, own, other), positions, end, BLOCK)
        key, key_position = _tokens_from(tl.where(takes_queries, other, own), positions, end, BLOCK)
        allowed = ((query - position)[:, None] == (key - key_position)[None, :]) & (key < end)[None, :]
        queries = _load_head(qkv, query, 0, 3, end, HEAD_WIDTH, CHANNELS)
        keys = _load_head(qkv, key, 1, 3, end, HEAD_WIDTH, CHANNELS)
        values = _load_head(qkv, key, 2, 3, end, HEAD_WIDTH, CHANNELS)
        of_outputs = _load_head(upstream, query, 0, 1, end, HEAD_WIDTH, CHANNELS)
        attended = _load_head(outputs, query, 0, 1, end, HEAD_WIDTH, CHANNELS)
        log_sum = tl.load(log_sums + _per_head(query), query < end, 0)

        scores = tl.where(allowed, dot(queries, tl.trans(keys)) * HEAD_WIDTH**-0.5, -float("inf"))
        shares = tl.exp(scores - log_sum[:, None])
        noise_at = _per_head(key)[None, :] * noise_width + position[:, None]
        kept_shares = dropped(shares, noise, noise_at, allowed, THRESHOLD)
        expected = tl.sum(widened(of_outputs) * widened(attended), 1)
        of_scores = kept_shares * dot(of_outputs, tl.trans(values)) - shares * expected[:, None]
        if takes_queries:
            of_own += dot(of_scores, keys)
        else:
            of_own += dot(tl.trans(of_scores), queries)
            of_values += dot(tl.trans(kept_shares), of_outputs)

    token = own + tl.arange(0, BLOCK)
    at, mask = _head_at(token, tl.program_id(2), 3, end, HEAD_WIDTH, CHANNELS)
    tl.store(gradient + at, of_own * HEAD_WIDTH**-0.5, mask)
    if tl.program_id(2) == 1:
        at, mask = _head_at(token, 2, 3, end, HEAD_WIDTH, CHANNELS)
        tl.store(gradient + at, of_values, mask)


def _loadable(noise: Tensor | None, qkv: Tensor) -> Tensor | None:
    """Triton 3.6 cannot compile a float64 product of values that depend on a load of single bytes."""
    return noise.long() if noise is not None and qkv.dtype == torch.float64 else noise


def _options(qkv: Tensor, heads: int, noise: Tensor | None, threshold: int) -> dict[str, Any]:
    head_width = qkv.shape[1] // (3 * heads)
    channels = max(triton.next_power_of_2(head_width), 16)  # the tensor cores' smallest tile
    return {
        "tokens": len(qkv),
        "noise_width": 0 if noise is None else noise.shape[2],
        "THRESHOLD": threshold,
        "HEAD_WIDTH": head_width,
        "CHANNELS": channels,
        "BLOCK": 32 if channels * qkv.itemsize <= 256 else 16,  # to fit shared memory
        "num_warps": 2,
        "num_stages": 1,  # the loops have two or three turns
    }


def attention(
    qkv: Tensor, positions: Tensor, heads: int, noise: Tensor | None, threshold: int
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """Returns the outputs [T, D], and what the backward pass needs besides the inputs."""
    outputs = qkv.new_empty(len(qkv), qkv.shape[1] // 3)
    log_sums = qkv.new_empty(len(qkv), heads, dtype=sum_dtype(qkv))
    options = _options(qkv, heads, noise, threshold)
    noise = _loadable(noise, qkv)
    grid = triton.cdiv(len(qkv), options["BLOCK"]), heads
    launch(attention_kernel, grid, qkv, positions, noise, outputs, log_sums, **options)
    return outputs, (outputs, log_sums)


def attention_backward(
    qkv: Tensor,
    positions: Tensor,
    heads: int,
    noise: Tensor | None,
    threshold: int,
    upstream: Tensor,
    *saved: Tensor,
) -> Tensor:
    gradient = torch.empty_like(qkv)
    options = _options(qkv, heads, noise, threshold)
    noise = _loadable(noise, qkv)
    grid = triton.cdiv(len(qkv), options["BLOCK"]), heads, 2
    launch(attention_backward_kernel, grid, qkv, positions, noise, *saved, upstream, gradient, **options)
    return gradient
