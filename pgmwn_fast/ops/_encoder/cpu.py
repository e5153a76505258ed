"""Launches the C++ layer kernels. `pgmwn_kernels` has Triton launchers with the same names and arguments.

All tensors are contiguous. `noise` holds dropout's random bytes, and a byte below `threshold` drops its element.
"""

from typing import Any

import torch
from torch import Tensor

from pgmwn_fast.ops import extension
from pgmwn_fast.ops.extension import DTYPE_CODES, address


def _dropout(noise: Tensor | None, threshold: int) -> Any:
    return extension.cpu.Dropout(address(noise), threshold)


def gelu(inputs: Tensor, outputs: Tensor, slopes: Tensor | None) -> None:
    addresses = map(address, (inputs, outputs, slopes))
    extension.cpu.gelu(DTYPE_CODES[inputs.dtype], inputs.numel(), *addresses, torch.get_num_threads())


def add_norm(
    branch: Tensor,
    residual: Tensor,
    noise: Tensor | None,
    threshold: int,
    gain: Tensor,
    bias: Tensor,
    epsilon: float,
    outputs: Tensor,
    normalized: Tensor,
    inverse_deviations: Tensor,
) -> None:
    extension.cpu.add_norm(
        DTYPE_CODES[branch.dtype],
        *branch.shape,
        *map(address, (branch, residual)),
        _dropout(noise, threshold),
        *map(address, (gain, bias)),
        epsilon,
        *map(address, (outputs, normalized, inverse_deviations)),
        torch.get_num_threads(),
    )


def add_norm_backward(
    upstream: Tensor,
    noise: Tensor | None,
    threshold: int,
    gain: Tensor,
    normalized: Tensor,
    inverse_deviations: Tensor,
) -> tuple[Tensor, Tensor]:
    """Returns the gradients of the branch and the residual, which are one tensor without dropout."""
    of_residual = torch.empty_like(upstream)
    of_branch = of_residual if noise is None else torch.empty_like(upstream)
    extension.cpu.add_norm_backward(
        DTYPE_CODES[upstream.dtype],
        *upstream.shape,
        address(upstream),
        _dropout(noise, threshold),
        *map(address, (gain, normalized, inverse_deviations, of_branch, of_residual)),
        torch.get_num_threads(),
    )
    return of_branch, of_residual


def attention(
    qkv: Tensor,
    positions: Tensor,
    heads: int,
    noise: Tensor | None,
    threshold: int,
    distance_bias: Tensor | None = None,
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """Returns the outputs [T, D]. The backward pass works from the inputs alone, so nothing else is saved."""
    outputs = qkv.new_empty(len(qkv), qkv.shape[1] // 3)
    _attention(qkv, positions, heads, noise, threshold, distance_bias, None, outputs)
    return outputs, ()


def attention_backward(
    qkv: Tensor,
    positions: Tensor,
    heads: int,
    noise: Tensor | None,
    threshold: int,
    upstream: Tensor,
    distance_bias: Tensor | None = None,
) -> Tensor:
    gradient = torch.empty_like(qkv)
    _attention(qkv, positions, heads, noise, threshold, distance_bias, upstream, gradient)
    return gradient


def _attention(
    qkv: Tensor,
    positions: Tensor,
    heads: int,
    noise: Tensor | None,
    threshold: int,
    distance_bias: Tensor | None,
    upstream: Tensor | None,
    result: Tensor,
) -> None:
    reach = 0
    if distance_bias is not None:
        reach = (distance_bias.shape[1] + 1) // 2
        real = torch.promote_types(qkv.dtype, torch.float32)
        distance_bias = distance_bias.to(real).expand(heads, 2 * reach - 1).contiguous()
    extension.cpu.attention(
        DTYPE_CODES[qkv.dtype],
        len(qkv),
        heads,
        qkv.shape[1] // (3 * heads),
        *map(address, (qkv, positions)),
        _dropout(noise, threshold),
        0 if noise is None else noise.shape[2],
        address(distance_bias),
        reach,
        *map(address, (upstream, result)),
        torch.get_num_threads(),
    )


def sample_sums(values: Tensor, owner: Tensor | None, sums: Tensor) -> None:
    extension.cpu.sample_sums(
        DTYPE_CODES[values.dtype],
        *values.shape,
        address(values),
        address(owner),
        len(sums),
        address(sums),
        torch.get_num_threads(),
    )


def row_dots(left: Tensor, right: Tensor, dots: Tensor) -> None:
    shape, addresses = (len(left), left.numel() // len(left)), map(address, (left, right, dots))
    extension.cpu.row_dots(DTYPE_CODES[left.dtype], *shape, *addresses, torch.get_num_threads())
