"""The kernels of `pgmwn_fast.ops._weighting.weight_net`, which defines what they compute.

The net is so small that its time on a GPU is all launches. All tensors are contiguous.
"""

from collections.abc import Callable, Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from pgmwn_kernels.common import dot, launch, whole_row

_ROWS, _DEPTH = 16, 64
_BLOCK_ROWS, _BLOCK_DEPTH = tl.constexpr(_ROWS), tl.constexpr(_DEPTH)


@triton.jit
def _running_mean(
    total: tl.tensor, mass: tl.tensor, value: tl.tensor, RATE: tl.constexpr, UPDATE: tl.constexpr
) -> tl.tensor:
    """Moves the average at the pointers `total` and `mass` towards `value`, and returns it."""
    new_total, new_mass = tl.load(total), tl.load(mass)
    if UPDATE:
        is_finite = tl.abs(value) < float("inf")
        new_total = tl.where(is_finite, new_total + RATE * (value - new_total), new_total)
        new_mass = tl.where(is_finite, new_mass + RATE * (1 - new_mass), new_mass)
        tl.debug_barrier()  # all threads have read the old values
        tl.store(total, new_total)
        tl.store(mass, new_mass)
    return new_total / tl.where(new_mass > 0, new_mass, 1)


@triton.jit(do_not_specialize=["size"])
def running_mean_kernel(
    values: tl.tensor,
    total: tl.tensor,
    mass: tl.tensor,
    result: tl.tensor,
    size: tl.tensor,
    RATE: tl.constexpr,
    UPDATE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    at = tl.arange(0, BLOCK)
    mean = tl.sum(tl.load(values + at, at < size, 0).to(total.dtype.element_ty)) / size
    tl.store(result, _running_mean(total, mass, mean, RATE, UPDATE))


@triton.jit(do_not_specialize=["samples"])
def standardize_kernel(
    keys: tl.tensor,
    total: tl.tensor,
    mass: tl.tensor,
    results: tl.tensor,
    samples: tl.tensor,
    RATE: tl.constexpr,
    UPDATE: tl.constexpr,
    EPSILON: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    key, sample = tl.program_id(0), tl.arange(0, BLOCK)
    values = tl.load(keys + key * samples + sample, sample < samples, 0)
    mean = _running_mean(total + key, mass + key, tl.sum(values) / samples, RATE, UPDATE)
    square = tl.num_programs(0) + key
    mean_square = _running_mean(
        total + square, mass + square, tl.sum(values * values) / samples, RATE, UPDATE
    )
    deviation = tl.sqrt(tl.maximum(mean_square - mean * mean, 0) + EPSILON)
    tl.store(results + key * samples + sample, (values - mean) / deviation, sample < samples)


@triton.jit
def _tile(matrix: tl.tensor, row: tl.tensor, column: tl.tensor, stride: tl.tensor) -> tl.tensor:
    return matrix + row[:, None] * stride + column[None, :]


@triton.jit
def _first_width(branch: tl.constexpr, width: tl.tensor) -> tl.tensor:
    """A branch reads the category, then the item if it is the last branch, then its scalar."""
    return (1 + branch // 2) * width + 1


@triton.jit
def _scalar_of(branch: tl.constexpr, scalars: tl.tensor, sample: tl.tensor, samples: tl.tensor) -> tl.tensor:
    """The branches take the rows 0, 2 and 1 of `scalars`."""
    return tl.load(scalars + (2 * branch) % 3 * samples + sample, sample < samples, 0)


@triton.jit(do_not_specialize=["samples"])
def item_logits_kernel(
    item: tl.tensor,
    category: tl.tensor,
    scalars: tl.tensor,
    weights: tl.tuple,
    biases: tl.tuple,
    hidden: tl.tensor,
    logits: tl.tensor,
    samples: tl.tensor,
    width: tl.tensor,
    HIDDEN: tl.constexpr,
) -> None:
    """`hidden` [N, 4, HIDDEN] receives the three branches' activations and the mixing layer's."""
    sample, unit = tl.program_id(0) * _BLOCK_ROWS + tl.arange(0, _BLOCK_ROWS), tl.arange(0, HIDDEN)
    inside = (sample < samples)[:, None]
    mixed = tl.zeros((_BLOCK_ROWS, HIDDEN), logits.dtype.element_ty) + tl.load(biases[3] + unit)[None, :]
    for branch in tl.static_range(3):
        stride = _first_width(branch, width)
        of_scalar = tl.load(weights[branch] + unit * stride + stride - 1)
        first = (
            _scalar_of(branch, scalars, sample, samples)[:, None] * of_scalar[None, :]
            + tl.load(biases[branch] + unit)[None, :]
        )
        for offset in range(0, width, _BLOCK_DEPTH):
            depth = offset + tl.arange(0, _BLOCK_DEPTH)
            is_deep = (depth < width)[None, :]
            matrix = _tile(weights[branch], unit, depth, stride)
            first += dot(
                tl.load(_tile(category, sample, depth, width), inside & is_deep, 0),
                tl.trans(tl.load(matrix, is_deep, 0)),
            )
            if branch == 2:
                first += dot(
                    tl.load(_tile(item, sample, depth, width), inside & is_deep, 0),
                    tl.trans(tl.load(matrix + width, is_deep, 0)),
                )
        first = tl.where(first < 0, 0, first)
        tl.store(_tile(hidden, sample, branch * HIDDEN + unit, 4 * HIDDEN), first, inside)
        mixed += dot(first, tl.trans(tl.load(_tile(weights[3], unit, branch * HIDDEN + unit, 3 * HIDDEN))))
    mixed = tl.where(mixed < 0, 0, mixed)
    tl.store(_tile(hidden, sample, 3 * HIDDEN + unit, 4 * HIDDEN), mixed, inside)
    tl.store(
        logits + sample,
        tl.sum(mixed * tl.load(weights[4] + unit)[None, :], 1) + tl.load(biases[4]),
        sample < samples,
    )


@triton.jit(do_not_specialize=["samples"])
def item_logits_backward_kernel(
    upstream: tl.tensor,
    item: tl.tensor,
    category: tl.tensor,
    scalars: tl.tensor,
    weights: tl.tuple,
    hidden: tl.tensor,
    of_weights: tl.tuple,
    of_biases: tl.tuple,
    samples: tl.tensor,
    width: tl.tensor,
    HIDDEN: tl.constexpr,
) -> None:
    """A program takes one branch and some of its columns. The first of each branch also stores the small gradients."""
    branch = tl.program_id(1)
    real: tl.constexpr = upstream.dtype.element_ty
    depth, unit = tl.program_id(0) * _BLOCK_DEPTH + tl.arange(0, _BLOCK_DEPTH), tl.arange(0, HIDDEN)
    is_deep = (depth < width)[None, :]
    mix_at = _tile(0, unit, branch * HIDDEN + unit, 3 * HIDDEN)
    mix, out = tl.load(weights[3] + mix_at), tl.load(weights[4] + unit)

    by_category, by_item = tl.zeros((HIDDEN, _BLOCK_DEPTH), real), tl.zeros((HIDDEN, _BLOCK_DEPTH), real)
    by_scalar, of_bias = tl.zeros((HIDDEN,), real), tl.zeros((HIDDEN,), real)
    of_mix, of_mix_bias = tl.zeros((HIDDEN, HIDDEN), real), tl.zeros((HIDDEN,), real)
    of_out, of_out_bias = tl.zeros((HIDDEN,), real), tl.zeros((_BLOCK_ROWS,), real)
    for offset in range(0, samples, _BLOCK_ROWS):
        sample = offset + tl.arange(0, _BLOCK_ROWS)
        inside = (sample < samples)[:, None]
        of_logits = tl.load(upstream + sample, sample < samples, 0)
        first = tl.load(_tile(hidden, sample, branch * HIDDEN + unit, 4 * HIDDEN), inside, 0)
        mixed = tl.load(_tile(hidden, sample, 3 * HIDDEN + unit, 4 * HIDDEN), inside, 0)
        of_mixed = tl.where(mixed > 0, of_logits[:, None] * out[None, :], 0)
        of_first = tl.where(first > 0, dot(of_mixed, mix), 0)
        by_category += dot(
            tl.trans(of_first), tl.load(_tile(category, sample, depth, width), inside & is_deep, 0)
        )
        by_item += dot(tl.trans(of_first), tl.load(_tile(item, sample, depth, width), inside & is_deep, 0))
        by_scalar += tl.sum(of_first * _scalar_of(branch, scalars, sample, samples)[:, None], 0)
        of_bias += tl.sum(of_first, 0)
        of_mix += dot(tl.trans(of_mixed), first)
        of_mix_bias += tl.sum(of_mixed, 0)
        of_out += tl.sum(mixed * of_logits[:, None], 0)
        of_out_bias += of_logits

    stride = _first_width(branch, width)
    for own in tl.static_range(3):
        if branch == own:
            matrix = _tile(of_weights[own], unit, depth, stride)
            tl.store(matrix, by_category, is_deep)
            if own == 2:
                tl.store(matrix + width, by_item, is_deep)
            if tl.program_id(0) == 0:
                tl.store(of_weights[own] + unit * stride + stride - 1, by_scalar)
                tl.store(of_biases[own] + unit, of_bias)
    if tl.program_id(0) == 0:
        tl.store(of_weights[3] + mix_at, of_mix)
        if branch == 0:
            tl.store(of_biases[3] + unit, of_mix_bias)
            tl.store(of_weights[4] + unit, of_out)
            tl.store(of_biases[4], tl.sum(of_out_bias))


def running_mean(values: Tensor, total: Tensor, mass: Tensor, rate: float, update: bool) -> Tensor:
    result, size = torch.empty_like(total), values.numel()
    launch(
        running_mean_kernel,
        (1,),
        values.contiguous(),
        total,
        mass,
        result,
        size,
        rate,
        update,
        **whole_row(size),
    )
    return result


def standardize(
    keys: Tensor, total: Tensor, mass: Tensor, rate: float, update: bool, epsilon: float
) -> Tensor:
    count, samples = keys.shape
    results = keys.new_empty(count, samples)
    launch(
        standardize_kernel,
        (count,),
        keys.contiguous(),
        total,
        mass,
        results,
        samples,
        rate,
        update,
        epsilon,
        **whole_row(samples),
    )
    return results


def item_logits(
    features: Sequence[Tensor], parameters: Sequence[Tensor]
) -> tuple[Tensor, Callable[[Tensor], list[Tensor]]]:
    """Returns the logits [N], and the function that takes their gradient to those of `parameters`."""
    item, category, scalars = (feature.contiguous() for feature in features)
    parameters = tuple(parameter.contiguous() for parameter in parameters)
    weights, biases = parameters[::2], parameters[1::2]
    (samples, width), units = item.shape, len(biases[0])
    hidden, logits = item.new_empty(samples, 4, units), item.new_empty(samples)
    tensors = item, category, scalars, weights, biases, hidden, logits
    launch(item_logits_kernel, (triton.cdiv(samples, _ROWS),), *tensors, samples, width, units, num_stages=2)

    def backward(upstream: Tensor) -> list[Tensor]:
        gradients = tuple(torch.empty_like(parameter) for parameter in parameters)
        tensors = (
            upstream.contiguous(),
            item,
            category,
            scalars,
            weights,
            hidden,
            gradients[::2],
            gradients[1::2],
        )
        launch(
            item_logits_backward_kernel,
            (triton.cdiv(width, _DEPTH), 3),
            *tensors,
            samples,
            width,
            units,
            num_stages=1,
        )
        return list(gradients)

    return logits, backward
