"""Weightings that learn nothing, for the baselines."""

import math

import torch
from torch import Tensor, nn

from pgmwn_fast.meta.features import ItemFeatures
from pgmwn_fast.meta.weight_nets import RunningMean, Weighting


class UniformWeights(nn.Module):
    def forward(self, features: ItemFeatures) -> Weighting:
        ones = torch.ones_like(features.distance)
        return Weighting(ones, ones)


class SuperLossWeights(nn.Module):
    """SuperLoss (Castells et al. 2020), for features whose `distance` is the loss.

    The weight s minimises (loss - mean loss) * s + regularization * log(s)^2, and is at most e.
    """

    def __init__(self, regularization: float = 1.0) -> None:
        super().__init__()
        self.mean_loss = RunningMean()
        self._regularization = regularization

    def forward(self, features: ItemFeatures) -> Weighting:
        excess = (features.distance - self.mean_loss(features.distance)) / self._regularization
        weights = features.floor_trusted(torch.exp(-_lambert_w((excess / 2).clamp_min(-1 / math.e))))
        return Weighting(weights, weights)


def _lambert_w(x: Tensor) -> Tensor:
    """Returns the w >= -1 with w * exp(w) = x. A fixed number of Newton steps suits a CUDA graph."""
    w = torch.where(x < 0, (2 * math.e * x + 2).clamp_min(0).sqrt() - 1, x.clamp_min(0).log1p())
    for _ in range(8):
        w = (w - (w - x * torch.exp(-w)) / (w + 1).clamp_min(1e-3)).clamp_min(-1)
    return w
