"""The running statistics and the layers of PGMWN's weight net."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pgmwn_fast.ops._weighting import MAX_BLOCK
from pgmwn_fast.ops.extension import triton_kernels
from pgmwn_fast.ops.launching import differentiable

_VARIANCE_FLOOR = 1e-4
_KERNEL_WIDTHS = (16, 32, 64)  # of the hidden layers


class Average(NamedTuple):
    """The state of an exponential average. Dividing `total` by `mass` removes the bias towards its start."""

    total: Tensor
    mass: Tensor
    rate: float
    update: bool


@torch.no_grad()
def running_mean(average: Average, values: Tensor, fused: bool) -> Tensor:
    """Moves a scalar `average` towards the mean of `values`, unless that is not finite, and returns the result."""
    if fused and values.numel() <= MAX_BLOCK:
        return triton_kernels("weight_net").running_mean(values, *average)
    return _moved(average, values.to(average.total.dtype).mean())


def _moved(average: Average, value: Tensor) -> Tensor:
    total, mass, rate, update = average
    if update:
        is_finite = value.isfinite()
        rates = is_finite.to(total.dtype) * rate
        total.lerp_(value.where(is_finite, 0).to(total.dtype), rates)
        mass.lerp_(torch.ones_like(mass), rates)
    return total / mass.clamp_min(rate)


def standardize(moments: Average, keys: Tensor, fused: bool) -> Tensor:
    """Standardises each row of `keys` [K, N] by `moments` [2, K, 1], its running mean and mean square."""
    if fused and keys.shape[1] <= MAX_BLOCK and not keys.requires_grad:
        return triton_kernels("weight_net").standardize(keys, *moments, _VARIANCE_FLOOR)
    with torch.no_grad():
        mean, mean_square = _moved(moments, torch.stack([keys, keys.square()]).mean(2, keepdim=True))
    return (keys - mean) * ((mean_square - mean.square()).clamp_min(0) + _VARIANCE_FLOOR).rsqrt()


def item_logits(
    item: Tensor, category: Tensor, scalars: Tensor, parameters: Sequence[Tensor], fused: bool
) -> Tensor:
    """Computes Eq. 2, 4, 6 and 7 up to the sigmoid, and returns [N].

    `item` and `category` are [N, D]. `scalars` [3, N] are the frequency, the distance and the neighbour distance.
    `parameters` are the weight and the bias of each of five layers, in the order in which they run below.
    """

    def reference(*parameters: Tensor) -> Tensor:
        frequency, distance, neighbour_distance = scalars.unsqueeze(2)  # [N, 1] each
        branches = [
            F.linear(torch.cat([category, frequency], dim=1), *parameters[0:2]),
            F.linear(torch.cat([category, neighbour_distance], dim=1), *parameters[2:4]),
            F.linear(torch.cat([category, item, distance], dim=1), *parameters[4:6]),
        ]
        mixed = F.linear(torch.cat(branches, dim=1).relu(), *parameters[6:8])
        return F.linear(mixed.relu(), *parameters[8:10]).squeeze(1)

    def kernel(*parameters: Tensor) -> Any:
        return triton_kernels("weight_net").item_logits((item, category, scalars), parameters)

    samples, width = category.shape
    suits_kernel = (
        len(parameters[1]) in _KERNEL_WIDTHS
        and (item.shape, scalars.shape, parameters[0].shape[1]) == (category.shape, (3, samples), width + 1)
        and all(
            feature.dtype == parameters[0].dtype and not feature.requires_grad
            for feature in (item, category, scalars)
        )
    )
    return (
        differentiable(kernel, reference, *parameters) if fused and suits_kernel else reference(*parameters)
    )
