"""Optimizers over flat buffers, with their learning rates on the device."""

from collections.abc import Iterable, Sequence
from typing import Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from pgmwn_fast.ops._encoder.adamw import CopyingAdamW
from pgmwn_fast.ops.dispatch import LAYERS, has_triton
from pgmwn_fast.training.hardware import keep_freed_memory

_ALIGNMENT = 64  # elements: matrix libraries take slower paths on unaligned weights

OptimizerName = Literal["adam", "adamw", "sgd"]


def flatten(parameters: Iterable[Tensor]) -> nn.Parameter:
    """Returns one parameter with one gradient, of which `parameters` and their gradients become views."""
    parameters = list(parameters)
    sizes = [-(-parameter.numel() // _ALIGNMENT) * _ALIGNMENT for parameter in parameters]
    flat = nn.Parameter(parameters[0].new_zeros(sum(sizes)))
    flat.grad = torch.zeros_like(flat)
    for parameter, data, gradient in zip(
        parameters, flat.data.split(sizes), flat.grad.split(sizes), strict=True
    ):
        parameter.data = data[: parameter.numel()].view_as(parameter).copy_(parameter.data)
        parameter.grad = gradient[: parameter.numel()].view_as(parameter)
    return flat


def flat_optimizer(
    name: OptimizerName,
    groups: Sequence[tuple[Iterable[Tensor], float]],
    precision: torch.dtype | None = None,
) -> Optimizer:
    """Makes an optimizer over one flat buffer per group. `groups` pairs parameters with their peak learning rate.

    On a GPU, AdamW also keeps the first group's weights in `precision`, for the matrix products.
    """
    keep_freed_memory()
    flats, peak_rates = [], []
    for parameters, rate in groups:
        trained = [parameter for parameter in parameters if parameter.requires_grad]
        if trained:
            flats.append(flatten(trained))
            peak_rates.append(rate)
    # The rates are tensors, since a Python number would be frozen into a CUDA graph.
    options = [
        {"params": [flat], "lr": torch.tensor(rate, device=flat.device), "peak_lr": rate}
        for flat, rate in zip(flats, peak_rates, strict=True)
    ]
    if name == "sgd":
        return torch.optim.SGD(options, fused=True)
    copies: dict[Tensor, Tensor] = {}
    if precision is not None and has_triton(LAYERS, flats[0]):
        copies[flats[0]] = torch.empty_like(flats[0], dtype=precision)
    return CopyingAdamW(options, 0.01 if name == "adamw" else 0.0, copies)


def set_rate(optimizer: Optimizer, share_of_peak: float) -> None:
    for group in optimizer.param_groups:
        group["lr"].fill_(group["peak_lr"] * share_of_peak)


def rate_share(step: int, steps: int, warmup_share: float) -> float:
    """Returns the share of the peak rate. It rises over `warmup_share` of the steps, then falls, never to 0."""
    warmup = int(steps * warmup_share)
    return (step + 1) / (warmup + 1) if step < warmup else (steps - step) / (steps - warmup)
