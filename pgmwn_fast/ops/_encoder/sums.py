"""Sums over packed rows, for pooling and for the tape.

Row t belongs to the sample `owner[t]`. With N samples, the owner N marks a filler row, which counts for nothing.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from pgmwn_fast.ops._encoder import launchers
from pgmwn_fast.ops.dispatch import has_cpp_layers
from pgmwn_fast.ops.extension import triton_kernels
from pgmwn_fast.ops.launching import differentiable


def sum_dtype(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def sample_sums(values: Tensor, owner: Tensor | None, samples: int, fused: bool) -> Tensor:
    """Adds up each sample's rows of `values` [T, F], and returns [samples, F].

    Without `owner` there is one sample. The kernels are not differentiable.
    """
    if not fused:
        if owner is None:
            return values.sum(0, keepdim=True)
        # A product with a 0/1 matrix sums in float32 and in a fixed order; index_add does neither.
        return (torch.arange(samples, device=values.device)[:, None] == owner).to(values.dtype) @ values
    sums = values.new_empty(samples, values.shape[1], dtype=sum_dtype(values))
    launchers(values, "sums").sample_sums(
        values.contiguous(), None if owner is None else owner.contiguous(), sums
    )
    return sums


def mean_pool(states: Tensor, owner: Tensor, samples: int, fused: bool) -> Tensor:
    """Returns the mean of each sample's rows, in float32 or better. The kernel is Triton's."""

    def reference(states: Tensor) -> Tensor:
        states = states.to(sum_dtype(states))
        in_cpp = not states.requires_grad and has_cpp_layers(states)
        counts = sample_sums(states.new_ones(len(states), 1), owner, samples, in_cpp)
        return sample_sums(states, owner, samples, in_cpp) / counts

    if not fused:
        return reference(states)
    return differentiable(
        lambda states: triton_kernels("sums").mean_pool(states, owner.contiguous(), samples),
        reference,
        states,
    )


def row_dots(left: Tensor, right: Tensor, axis: int, fused: bool) -> Tensor:
    """Sums the product of two tensors of one shape over all axes but `axis`."""
    suits_kernel = axis == 0 and left.dtype == right.dtype and left.is_contiguous() and right.is_contiguous()
    if fused and suits_kernel:
        dots = left.new_empty(len(left), dtype=sum_dtype(left))
        launchers(left, "sums").row_dots(left, right, dots)
        return dots
    if left.dtype == torch.float16:  # both factors carry the loss scale
        left = left.float()
    return (left * right).sum([other for other in range(left.dim()) if other != axis], dtype=sum_dtype(left))


def mix_terms(terms: Sequence[Tensor], owner: Tensor, coefficients: Tensor, fused: bool) -> Tensor:
    """Adds up K contiguous matrices [T, F], each row times its sample's `coefficients` [N, K]."""
    if fused:
        return triton_kernels("sums").mix_terms(terms, owner.contiguous(), coefficients)
    by_row = F.pad(coefficients, (0, 0, 0, 1))[owner]
    return (torch.stack(list(terms), dim=2) * by_row[:, None]).sum(2).to(terms[0].dtype)
