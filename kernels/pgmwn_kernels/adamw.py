"""One pass that takes an AdamW step on a flat buffer and writes the buffer's low-precision copy."""

import math

import triton
import triton.language as tl
from torch import Tensor

from pgmwn_kernels.common import launch

_BLOCK = 2048


@triton.jit
def adamw_kernel(
    weights: tl.tensor,
    gradient: tl.tensor,
    first_moment: tl.tensor,
    second_moment: tl.tensor,
    copy: tl.tensor,
    step: tl.tensor,
    learning_rate: tl.tensor,
    size: tl.tensor,
    BETA1: tl.constexpr,
    BETA2: tl.constexpr,
    LOG_BETA1: tl.constexpr,
    LOG_BETA2: tl.constexpr,
    EPSILON: tl.constexpr,
    DECAY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < size
    real: tl.constexpr = weights.dtype.element_ty
    # In the first steps, 1 - beta ** step would lose most of float32's digits.
    steps = tl.load(step).to(tl.float64)
    first_correction = (1 - tl.exp(steps * LOG_BETA1)).to(real)
    second_correction = (1 - tl.exp(steps * LOG_BETA2)).to(real)
    rate = tl.load(learning_rate).to(real)

    slope = tl.load(gradient + at, inside, 0)
    first = BETA1 * tl.load(first_moment + at, inside, 0) + (1 - BETA1) * slope
    second = BETA2 * tl.load(second_moment + at, inside, 0) + (1 - BETA2) * slope * slope
    weight = tl.load(weights + at, inside, 0)
    weight -= rate * DECAY * weight
    weight -= rate / first_correction * first / (tl.sqrt(second / second_correction) + EPSILON)
    tl.store(first_moment + at, first, inside)
    tl.store(second_moment + at, second, inside)
    tl.store(weights + at, weight, inside)
    if copy is not None:
        tl.store(copy + at, weight, inside)


def adamw(
    weights: Tensor,
    gradient: Tensor,
    moments: tuple[Tensor, Tensor],
    copy: Tensor | None,
    step: Tensor,
    learning_rate: Tensor,
    betas: tuple[float, float],
    epsilon: float,
    decay: float,
) -> None:
    """Updates `weights`, `moments` and `copy` in place. `step` already counts this step."""
    size = weights.numel()
    tensors = weights, gradient, *moments, copy, step, learning_rate
    constants = *betas, *map(math.log, betas), epsilon, decay, _BLOCK
    launch(adamw_kernel, (triton.cdiv(size, _BLOCK),), *tensors, size, *constants)
