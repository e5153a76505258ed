"""The layers of a packed encoder on [T, D] matrices. Each runs its CPU kernel if `fused`, else plain torch.

Weights are float32 or float64, and activations may be narrower. The kernels have a first derivative only.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from pgmwn_fast.ops import extension
from pgmwn_fast.ops._encoder.dropout import Noise, dropped, for_kernel
from pgmwn_fast.ops._encoder.products import product, sample_sums, sum_dtype
from pgmwn_fast.ops.extension import DTYPE_CODES, address


def linear(inputs: Tensor, weight: Tensor, bias: Tensor, fused: bool) -> Tensor:
    if not fused:
        return F.linear(inputs, weight.to(inputs.dtype), bias.to(inputs.dtype))
    handle = _WeightGradients.apply(inputs.detach(), weight, bias)
    return _Linear.apply(inputs, handle, weight.detach().to(inputs.dtype), bias.detach())


def gelu(inputs: Tensor, fused: bool) -> Tensor:
    if not fused:
        return F.gelu(inputs)
    return _Gelu.apply(inputs.contiguous()) if inputs.requires_grad else _gelu(inputs.contiguous(), None)


def _gelu(inputs: Tensor, slopes: Tensor | None) -> Tensor:
    outputs = torch.empty_like(inputs)
    extension.cpu.gelu(
        DTYPE_CODES[inputs.dtype],
        inputs.numel(),
        *map(address, (inputs, outputs, slopes)),
        torch.get_num_threads(),
    )
    return outputs


def add_norm(
    branch: Tensor,
    residual: Tensor,
    noise: Noise | None,
    gain: Tensor,
    bias: Tensor,
    epsilon: float,
    fused: bool,
) -> tuple[Tensor, Callable[[], Tensor]]:
    """LayerNorm(residual + dropout(branch)), and a function that gives the same before gain and bias."""
    if not fused:
        added = residual.to(gain.dtype) + dropped(branch, noise)
        outputs = F.layer_norm(added, gain.shape, gain, bias, epsilon).to(branch.dtype)
        return outputs, lambda: F.layer_norm(added, gain.shape, eps=epsilon)
    branch, residual = branch.contiguous(), residual.contiguous()
    normalized = torch.empty_like(branch)  # filled by the kernel
    if not torch.is_grad_enabled():  # for one title, autograd's wrappers take longer than the kernel
        return _add_norm(branch, residual, noise, gain, bias, epsilon, normalized)[0], normalized.detach
    handle = _WeightGradients.apply(normalized, gain, bias)
    outputs = _AddNorm.apply(
        branch, residual, handle, noise, gain.detach(), bias.detach(), epsilon, normalized
    )
    return outputs, normalized.detach


def _add_norm(
    branch: Tensor,
    residual: Tensor,
    noise: Noise | None,
    gain: Tensor,
    bias: Tensor,
    epsilon: float,
    normalized: Tensor,
) -> tuple[Tensor, Tensor]:
    if residual.dtype != branch.dtype or gain.dtype != sum_dtype(branch):
        raise TypeError(f"no kernel adds {branch.dtype} to {residual.dtype} under a gain of {gain.dtype}")
    outputs, inverse_deviations = torch.empty_like(branch), gain.new_empty(branch.shape[0])
    extension.cpu.add_norm(
        DTYPE_CODES[branch.dtype],
        *branch.shape,
        *map(address, (branch, residual)),
        for_kernel(noise),
        *map(address, (gain, bias)),
        epsilon,
        *map(address, (outputs, normalized, inverse_deviations)),
        torch.get_num_threads(),
    )
    return outputs, inverse_deviations


class _WeightGradients(torch.autograd.Function):
    """Turns a layer's output gradient into those of its weight, a matrix or a gain, and its bias.

    As a node of its own, autograd skips it in the tape's backward pass, which wants neither.
    """

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(inputs)
        ctx.is_matrix = weight.dim() == 2
        return inputs.new_empty_strided((len(inputs), len(bias)), (0, 0))  # only its shape counts

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        def column_sums(values: Tensor) -> Tensor:
            return sample_sums(values, None, 1, fused=True)[0]

        (inputs,) = ctx.saved_tensors
        of_weight = product(upstream.T, inputs.T) if ctx.is_matrix else column_sums(upstream * inputs)
        return None, of_weight, column_sums(upstream)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, handle: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(weight)
        return product(inputs, weight, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return product(upstream, ctx.saved_tensors[0].T), upstream, None, None


class _Gelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor) -> Tensor:
        outputs = _gelu(inputs, slopes := torch.empty_like(inputs))
        ctx.save_for_backward(slopes)
        return outputs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        return upstream * ctx.saved_tensors[0]


class _AddNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        branch: Tensor,
        residual: Tensor,
        handle: Tensor,
        noise: Noise | None,
        gain: Tensor,
        bias: Tensor,
        epsilon: float,
        normalized: Tensor,
    ) -> Tensor:
        outputs, inverse_deviations = _add_norm(branch, residual, noise, gain, bias, epsilon, normalized)
        ctx.save_for_backward(gain, normalized, inverse_deviations)
        ctx.noise = noise
        return outputs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        upstream = upstream.contiguous()
        of_residual = torch.empty_like(upstream)
        of_branch = of_residual if ctx.noise is None else torch.empty_like(upstream)
        extension.cpu.add_norm_backward(
            DTYPE_CODES[upstream.dtype],
            *upstream.shape,
            address(upstream),
            for_kernel(ctx.noise),
            *map(address, (*ctx.saved_tensors, of_branch, of_residual)),
            torch.get_num_threads(),
        )
        return of_branch, of_residual, upstream, None, None, None, None, None
