"""Defines the LDAM loss in plain torch. The kernels are tested against this, and fall back to it.

It differentiates to any order, reads no value back to the host and has static shapes. The public function has
checked its arguments.
"""

import torch
from torch import Tensor

IGNORED_TARGET = -100


def ldam_log_probabilities(logits: Tensor, target: Tensor, margins: Tensor, scale: float) -> Tensor:
    """[N, C] log-softmax of the scaled logits, with the margin taken off each row's target."""
    counted = (target != IGNORED_TARGET)[:, None]
    label = target[:, None] * counted
    logits = torch.where(counted, logits.to(margins.dtype), 0.0)
    # Shifted first: beside a logit of 1e4, float32 would round the margin.
    shifted = logits - logits.detach().amax(1, keepdim=True)
    adjusted = shifted.scatter_add(1, label, -margins[:, None].gather(0, label))
    return (scale * adjusted).log_softmax(1)


def ldam_loss(
    logits: Tensor,
    target: Tensor,
    margins: Tensor,
    weight: Tensor | None,
    scale: float,
    smoothing: float,
    reduction: str,
) -> Tensor:
    """logits [N, C], target [N], margins [C] and weight [N], the last two in the compute dtype."""
    counted = target != IGNORED_TARGET
    log_probabilities = ldam_log_probabilities(logits, target, margins, scale)
    losses = -log_probabilities.gather(1, (target * counted)[:, None])[:, 0]
    if smoothing > 0:
        losses = (1 - smoothing) * losses - smoothing * log_probabilities.mean(1)
    losses = torch.where(counted, losses, 0.0)
    if weight is not None:
        losses = losses * torch.where(counted, weight, 0.0)
    if reduction == "none":
        return losses
    return losses.sum() / max(len(losses), 1) if reduction == "mean" else losses.sum()
