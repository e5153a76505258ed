"""The linear, GELU and LayerNorm layers of a packed encoder, on [T, D] matrices.

Weights are float32 or float64, and activations may be narrower. The kernels have a first derivative only.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from pgmwn_fast.ops._encoder import launchers
from pgmwn_fast.ops._encoder.destinations import take_destination
from pgmwn_fast.ops._encoder.dropout import Noise, dropped, for_kernel
from pgmwn_fast.ops._encoder.int8 import Int8Products
from pgmwn_fast.ops._encoder.products import product, write_product
from pgmwn_fast.ops._encoder.sums import sample_sums, sum_dtype

_NO_INT8 = Int8Products()


def linear(
    inputs: Tensor,
    weight: Tensor,
    bias: Tensor,
    fused: bool,
    copies: Sequence[Tensor] | None = None,
    int8: Int8Products = _NO_INT8,
) -> tuple[Tensor, Tensor]:
    """Returns the layer's outputs, and the inputs for a residual connection around it to use.

    `copies` are the weight and the bias in the dtype of `inputs`. Given them, the backward product also adds itself to
    the residual's gradient, in place, which saves a launch.
    """
    if not fused:
        return F.linear(inputs, weight.to(inputs.dtype), bias.to(inputs.dtype)), inputs
    handle = _WeightGradients.apply(inputs.detach(), weight, bias, int8.weight_gradients)
    if copies is not None:
        return _Linear.apply(inputs, handle, *copies, int8.passes)
    matrix = weight.detach() if int8.passes else weight.detach().to(inputs.dtype)
    return _Linear.apply(inputs, handle, matrix, bias.detach(), int8.passes)[0], inputs


def gelu(inputs: Tensor, fused: bool) -> Tensor:
    if not fused:
        return F.gelu(inputs)
    return _Gelu.apply(inputs.contiguous()) if inputs.requires_grad else _gelu(inputs.contiguous(), None)


def _gelu(inputs: Tensor, slopes: Tensor | None) -> Tensor:
    outputs = torch.empty_like(inputs)
    launchers(inputs, "layers").gelu(inputs, outputs, slopes)
    return outputs


def add_norm(
    branch: Tensor,
    residual: Tensor | None,
    noise: Noise | None,
    gain: Tensor,
    bias: Tensor,
    epsilon: float,
    fused: bool,
) -> tuple[Tensor, Callable[[], Tensor]]:
    """Returns LayerNorm(residual + dropout(branch)), and a function that gives the same before gain and bias.

    The C++ kernel needs a residual.
    """
    if not fused:
        added = dropped(branch, noise)
        added = added.to(gain.dtype) if residual is None else residual.to(gain.dtype) + added
        outputs = F.layer_norm(added, gain.shape, gain, bias, epsilon).to(branch.dtype)
        return outputs, lambda: F.layer_norm(added, gain.shape, eps=epsilon)
    branch, residual = branch.contiguous(), None if residual is None else residual.contiguous()
    normalized = torch.empty_like(branch)  # filled by the kernel
    if not torch.is_grad_enabled():  # for one title, autograd's wrappers take longer than the kernel
        return _add_norm(branch, residual, noise, gain, bias, epsilon, normalized)[0], normalized.detach
    handle = _WeightGradients.apply(normalized, gain, bias, False)
    outputs = _AddNorm.apply(
        branch, residual, handle, noise, gain.detach(), bias.detach(), epsilon, normalized
    )
    return outputs, normalized.detach


def _add_norm(
    branch: Tensor,
    residual: Tensor | None,
    noise: Noise | None,
    gain: Tensor,
    bias: Tensor,
    epsilon: float,
    normalized: Tensor,
) -> tuple[Tensor, Tensor]:
    if residual is not None and residual.dtype != branch.dtype:
        raise TypeError(f"no kernel adds {branch.dtype} to {residual.dtype}")
    if gain.dtype != sum_dtype(branch):
        raise TypeError(f"no kernel normalises {branch.dtype} under a gain of {gain.dtype}")
    outputs, inverse_deviations = torch.empty_like(branch), gain.new_empty(branch.shape[0])
    results = outputs, normalized, inverse_deviations
    launchers(branch, "layers").add_norm(branch, residual, *for_kernel(noise), gain, bias, epsilon, *results)
    return outputs, inverse_deviations


class _WeightGradients(torch.autograd.Function):
    """Turns a layer's output gradient into those of its weight, a matrix or a gain, and its bias.

    As a node of its own, autograd skips it in the tape's backward pass, which wants neither.
    """

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor, int8: bool) -> Tensor:
        ctx.save_for_backward(inputs)
        ctx.weight, ctx.int8 = weight, int8
        return inputs.new_empty_strided((len(inputs), len(bias)), (0, 0))  # only its shape counts

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        def column_sums(values: Tensor) -> Tensor:
            return sample_sums(values, None, 1, fused=True)[0]

        (inputs,) = ctx.saved_tensors
        if ctx.weight.dim() == 1:
            return None, column_sums(upstream * inputs), column_sums(upstream), None
        of_weight = take_destination(ctx.weight)
        if of_weight is None:
            of_weight = product(upstream.T, inputs.T, int8=ctx.int8)
        else:
            write_product(upstream.T, inputs.T, of_weight, add=False, int8=ctx.int8)
        return None, of_weight, column_sums(upstream) if ctx.needs_input_grad[2] else None, None


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, handle: Tensor, weight: Tensor, bias: Tensor, int8: bool
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(weight)
        ctx.set_materialize_grads(False)
        ctx.int8 = int8
        return product(inputs, weight, bias, int8), inputs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor, of_residual: Tensor | None) -> tuple[Tensor | None, ...]:
        (weight,) = ctx.saved_tensors
        if of_residual is None:
            return product(upstream, weight.T, int8=ctx.int8), upstream, None, None, None
        return of_residual.addmm_(upstream, weight), upstream, None, None, None


class _Gelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor) -> Tensor:
        slopes = torch.empty_like(inputs)
        outputs = _gelu(inputs, slopes)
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
        residual: Tensor | None,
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
        launch = launchers(upstream, "layers").add_norm_backward
        of_branch, of_residual = launch(upstream, *for_kernel(ctx.noise), *ctx.saved_tensors)
        return (
            of_branch,
            of_residual if ctx.needs_input_grad[1] else None,
            upstream,
            None,
            None,
            None,
            None,
            None,
        )
