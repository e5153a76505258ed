"""GELU, and LayerNorm of a residual sum. The launchers mirror `pgmwn_fast.ops._encoder.cpu`.

All tensors are contiguous. `noise` holds dropout's random bytes, and a byte below `threshold` drops its element.
"""

import triton
import triton.language as tl
from torch import Tensor

from pgmwn_kernels.common import dropped, launch, whole_row, widened

_GELU_BLOCK = 1024


@triton.jit
def gelu_kernel(
    inputs: tl.tensor, outputs: tl.tensor, slopes: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x = widened(tl.load(inputs + at, at < size, 0))
    cdf = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)  # 1 / sqrt(2)
    tl.store(outputs + at, x * cdf, at < size)
    if slopes is not None:
        density = tl.exp(-0.5 * x * x) * 0.3989422804014327  # 1 / sqrt(2 pi)
        tl.store(slopes + at, cdf + x * density, at < size)


@triton.jit
def add_norm_kernel(
    branch: tl.tensor,
    residual: tl.tensor,
    noise: tl.tensor,
    gain: tl.tensor,
    bias: tl.tensor,
    outputs: tl.tensor,
    normalized: tl.tensor,
    inverse_deviations: tl.tensor,
    width: tl.tensor,
    THRESHOLD: tl.constexpr,
    EPSILON: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    at, inside = row * width + column, column < width
    added = dropped(widened(tl.load(branch + at, inside, 0)), noise, at, inside, THRESHOLD)
    if residual is not None:
        added += widened(tl.load(residual + at, inside, 0))
    centred = tl.where(inside, added - tl.sum(added) / width, 0)
    inverse_deviation = 1 / tl.sqrt(tl.sum(centred * centred) / width + EPSILON)
    standard = centred * inverse_deviation
    tl.store(outputs + at, standard * tl.load(gain + column, inside) + tl.load(bias + column, inside), inside)
    tl.store(normalized + at, standard, inside)
    tl.store(inverse_deviations + row, inverse_deviation)


@triton.jit
def add_norm_backward_kernel(
    upstream: tl.tensor,
    noise: tl.tensor,
    gain: tl.tensor,
    normalized: tl.tensor,
    inverse_deviations: tl.tensor,
    of_branch: tl.tensor,
    of_residual: tl.tensor,
    width: tl.tensor,
    THRESHOLD: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    at, inside = row * width + column, column < width
    of_standard = widened(tl.load(upstream + at, inside, 0)) * tl.load(gain + column, inside, 0)
    standard = widened(tl.load(normalized + at, inside, 0))
    through_statistics = (tl.sum(of_standard) + standard * tl.sum(of_standard * standard)) / width
    of_added = (of_standard - through_statistics) * tl.load(inverse_deviations + row)
    tl.store(of_residual + at, of_added, inside)
    tl.store(of_branch + at, dropped(of_added, noise, at, inside, THRESHOLD), inside)


def gelu(inputs: Tensor, outputs: Tensor, slopes: Tensor | None) -> None:
    size = inputs.numel()
    launch(gelu_kernel, (triton.cdiv(size, _GELU_BLOCK),), inputs, outputs, slopes, size, _GELU_BLOCK)


def add_norm(
    branch: Tensor,
    residual: Tensor | None,
    noise: Tensor | None,
    threshold: int,
    gain: Tensor,
    bias: Tensor,
    epsilon: float,
    outputs: Tensor,
    normalized: Tensor,
    inverse_deviations: Tensor,
) -> None:
    rows, width = branch.shape
    tensors = branch, residual, noise, gain, bias, outputs, normalized, inverse_deviations
    launch(add_norm_kernel, (rows,), *tensors, width, threshold, epsilon, **whole_row(width))


def add_norm_backward(
    upstream: Tensor,
    noise: Tensor | None,
    threshold: int,
    gain: Tensor,
    normalized: Tensor,
    inverse_deviations: Tensor,
) -> tuple[Tensor, Tensor]:
    """Returns the gradients of the branch and the residual as two tensors, so that one can be added to."""
    rows, width = upstream.shape
    gradients = upstream.new_empty(rows, width), upstream.new_empty(rows, width)
    tensors = upstream, noise, gain, normalized, inverse_deviations, *gradients
    launch(add_norm_backward_kernel, (rows,), *tensors, width, threshold, **whole_row(width))
    return gradients
