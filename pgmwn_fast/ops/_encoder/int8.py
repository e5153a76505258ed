"""Multiplies matrices in int8 on a CPU, at least twice as fast as in floating point. Nothing here is differentiable.

Each row of each factor has a scale of its own, and the sums are exact. So in a linear layer, a token's result does not
depend on the other tokens of its batch.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pgmwn_fast.ops import extension
from pgmwn_fast.ops.dispatch import has_cpp_layers
from pgmwn_fast.ops.extension import DTYPE_CODES, address

MAX_DEPTH = 2**31 // 127**2
"""A longer sum could overflow."""
_SMALLEST_RANGE = 1e-17  # as in csrc/cpu/int8.cpp
_RUN = 48  # the numbers along the depth that AVX2 adds up in two sums of 16 bits


def has_int8(like: Tensor) -> bool:
    """Tells whether the kernel can take tensors like this one, and is the fastest way."""
    if not hasattr(extension.cpu, "int8_product"):
        return False
    if extension.cpu.__name__.endswith("avx512"):
        capabilities = torch.cpu.get_capabilities()
        # That build needs VNNI. Where there is AMX, it multiplies bfloat16 faster than VNNI does int8.
        if not capabilities.get("avx512_vnni") or capabilities.get("amx_bf16"):
            return False
    return like.dtype != torch.float64 and has_cpp_layers(like)


class Int8Products(NamedTuple):
    """Which products of a linear layer are in int8."""

    passes: bool = False
    """Those for its outputs and for its inputs' gradient, whose errors go on through the other layers."""
    weight_gradients: bool = False


class Int8Factor(NamedTuple):
    """A right factor [N, K], rounded and laid out for the kernel."""

    words: Tensor
    shape: torch.Size


def _for_kernel(matrix: Tensor) -> tuple[Any, Tensor]:
    """Returns the kernel's description of a matrix, and the tensor that must outlive it."""
    is_transposed = not matrix.is_contiguous() and matrix.stride() == (1, len(matrix))
    matrix = matrix if is_transposed else matrix.contiguous()
    return extension.cpu.Factor(
        DTYPE_CODES[matrix.dtype], address(matrix), *matrix.shape, is_transposed
    ), matrix


def int8_factor(right: Tensor) -> Int8Factor:
    words = right.new_empty(extension.cpu.int8_packed_size(*right.shape), dtype=torch.int32)
    factor, right = _for_kernel(right)
    extension.cpu.int8_pack(factor, address(words), torch.get_num_threads())
    return Int8Factor(words, right.shape)


def int8_product(
    left: Tensor, right: Tensor | Int8Factor, bias: Tensor | None = None, out: Tensor | None = None
) -> Tensor:
    """Returns left [M, K] @ right [N, K].T + bias, in `out` or else in the dtype of `left`."""
    right = right if isinstance(right, Int8Factor) else int8_factor(right)
    (rows, depth), columns = left.shape, right.shape[0]
    out = left.new_empty(rows, columns) if out is None else out
    fits = depth == right.shape[1] <= MAX_DEPTH and out.shape == (rows, columns) and out.is_contiguous()
    if not fits or not (bias is None or (bias.dtype, bias.shape) == (torch.float32, (columns,))):
        raise TypeError(
            f"no int8 kernel takes {list(left.shape)} and {list(right.shape)} to {list(out.shape)}"
        )
    factor, left = _for_kernel(left)
    bias = None if bias is None else bias.contiguous()
    results = DTYPE_CODES[out.dtype], address(out)
    extension.cpu.int8_product(
        factor, address(right.words), columns, address(bias), *results, torch.get_num_threads()
    )
    return out


def int8_reference(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """Computes `int8_product` in plain torch, as this processor's build does. csrc/cpu/int8_words.h has the reasons."""
    if extension.cpu.__name__.endswith("avx2"):
        factors = _rounded_for_short_sums(left, 127, 210), _rounded_for_short_sums(right, 64, 150)
    else:
        factors = _rounded(left.float(), 127), _rounded(right.float(), 127)
    return (factors[0] @ factors[1].T + (0 if bias is None else bias)).to(left.dtype)


def _rounded(matrix: Tensor, largest: int, least_scales: Tensor | float = 0.0) -> Tensor:
    """Rounds each row to multiples of its own scale, at most `largest` of them."""
    scales = matrix.abs().amax(1, keepdim=True).clamp_min(_SMALLEST_RANGE) / largest
    scales = scales.clamp_min(least_scales)
    return (matrix * (1 / scales)).round().double() * scales


def _rounded_for_short_sums(matrix: Tensor, largest: int, longest: int) -> Tensor:
    """Reflects each four numbers, and rounds so that those of one 16-bit sum have a length of at most `longest`."""
    # [rows, runs, words, halves of a word, 2]
    runs = F.pad(matrix.float(), (0, -matrix.shape[1] % _RUN)).unflatten(1, (-1, _RUN // 4, 2, 2))
    runs = runs.sum((3, 4), keepdim=True) / 2 - runs
    lengths = runs.square().sum((2, 4)).amax((1, 2)).sqrt()
    return _rounded(runs.flatten(1), largest, lengths[:, None] / longest)
