"""Optimizers over flat buffers, with their learning rates on the device."""

from collections.abc import Iterable, Sequence
from typing import Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from pgmwn_fast.training.hardware import keep_freed_memory

_ALIGNMENT = 64  # elements: matrix libraries take slower paths on unaligned weights

OptimizerName = Literal["adam", "adamw", "sgd"]


def flatten(parameters: Iterable[Tensor]) -> nn.Parameter:
    """One parameter and one gradient, of which `parameters` and their gradients become views."""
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


def flat_optimizer(name: OptimizerName, groups: Sequence[tuple[Iterable[Tensor], float]]) -> Optimizer:
    """`groups` pairs parameters with their peak learning rate."""
    keep_freed_memory()
    options = []
    for parameters, rate in groups:
        if not (trained := [parameter for parameter in parameters if parameter.requires_grad]):
            continue
        flat = flatten(trained)
        # A Python number would be frozen into a CUDA graph.
        options.append({"params": [flat], "lr": torch.tensor(rate, device=flat.device), "peak_lr": rate})
    if name == "sgd":
        return torch.optim.SGD(options, fused=True)
    decay = 0.01 if name == "adamw" else 0.0
    return torch.optim.AdamW(options, weight_decay=decay, fused=True, capturable=flat.is_cuda)


def set_rate(optimizer: Optimizer, share_of_peak: float) -> None:
    for group in optimizer.param_groups:
        group["lr"].fill_(group["peak_lr"] * share_of_peak)


def rate_share(step: int, steps: int, warmup_share: float) -> float:
    """A linear rise over the first `warmup_share` of the steps, then a linear fall. Never zero."""
    warmup = int(steps * warmup_share)
    return (step + 1) / (warmup + 1) if step < warmup else (steps - step) / (steps - warmup)
