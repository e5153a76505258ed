"""Helpers that the Triton kernels and their launchers share."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    """Launches `kernel` on the device of its first argument, in that device's current stream.

    Left alone, Triton takes the current device, wherever the tensors are.
    """
    with torch.cuda.device_of(arguments[0]):
        kernel[grid](*arguments, **options)


def whole_row(width: int) -> dict[str, int]:
    """Returns the launch options of a kernel that holds a whole row in one block."""
    block = triton.next_power_of_2(width)
    return {"BLOCK": block, "num_warps": min(max(block // 256, 1), 16)}


def sum_dtype(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


@triton.jit
def widened(values: tl.tensor) -> tl.tensor:
    """Converts to the dtype of the arithmetic: float64 stays, and all else becomes float32."""
    return values.to(tl.float64 if values.dtype == tl.float64 else tl.float32)


@triton.jit
def within(column: tl.tensor, width: tl.tensor, has_row: tl.tensor) -> tl.tensor:
    """Returns `has_row & (column < width)`. Triton 3.9's interpreter would broadcast the scalar as an integer."""
    return column < tl.where(has_row, width, 0)


@triton.jit
def dot(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """Multiplies two tiles in the dtype of `right`, and returns the widened product."""
    # Three TF32 products give float32's accuracy on the tensor cores.
    precision: tl.constexpr = "tf32x3" if right.dtype == tl.float32 else "ieee"
    wide: tl.constexpr = tl.float64 if right.dtype == tl.float64 else tl.float32
    return tl.dot(left.to(right.dtype), right, input_precision=precision, out_dtype=wide)


@triton.jit
def dropped(
    values: tl.tensor, noise: tl.tensor, at: tl.tensor, mask: tl.tensor, THRESHOLD: tl.constexpr
) -> tl.tensor:
    """Applies dropout by the random bytes `noise[at]`. Without `noise`, the values pass unchanged."""
    if noise is not None:
        is_kept = tl.load(noise + at, mask, 0).to(tl.int32) >= THRESHOLD
        values = tl.where(is_kept, values * (256 / (256 - THRESHOLD)), 0)
    return values
