"""Networks that give each training row a weight."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pgmwn_fast.meta.features import ItemFeatures
from pgmwn_fast.ops import prior_order_loss

_PRIOR_SHARPNESS = 4.0


class Weighting(NamedTuple):
    weights: Tensor
    """[N] for people to read."""
    coefficients: Tensor
    """[N] or [N, K]: what each loss term is multiplied by."""
    penalty: Tensor | None = None
    """A regulariser that joins the meta loss in Eq. 20."""


class RunningMean(nn.Module):
    """An exponential average with no bias towards its start. It skips values that are not finite."""

    total: Tensor
    mass: Tensor

    def __init__(self, *shape: int, rate: float = 0.02) -> None:
        super().__init__()
        self._rate = rate
        self.register_buffer("total", torch.zeros(shape))
        self.register_buffer("mass", torch.zeros(shape))

    @torch.no_grad()
    def forward(self, value: Tensor) -> Tensor:
        if self.training:
            is_finite = value.isfinite()
            rate = is_finite.to(self.total.dtype) * self._rate
            self.total.lerp_(value.where(is_finite, 0).to(self.total.dtype), rate)
            self.mass.lerp_(torch.ones_like(self.mass), rate)
        return self.total / self.mass.clamp_min(self._rate)


def xavier_linear(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.xavier_normal_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def _with_mean_one(weights: Tensor) -> Tensor:
    return weights / weights.mean().clamp_min(1e-6)


class LossWeightNet(nn.Module):
    """Meta-Weight-Net (Shu et al. 2019): a sample's weight [N, 1] as a function of its loss [N, 1].

    `normalize` divides the weights by their batch mean. Without it, the meta loss mostly asks for a longer
    step, and all weights can rise to 1 together.
    """

    def __init__(self, hidden: int = 100, normalize: bool = True) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(1, hidden), nn.ReLU(), nn.Linear(hidden, 1), nn.Sigmoid())
        self._normalize = normalize

    def forward(self, losses: Tensor) -> Tensor:
        weights = self.layers(losses.sum(1, keepdim=True))
        return _with_mean_one(weights) if self._normalize else weights


class _ItemWeigher(nn.Module):
    """Eq. 2, 4, 6 and 7, up to the sigmoid."""

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.frequency = xavier_linear(width + 1, hidden)
        self.item = xavier_linear(2 * width + 1, hidden)
        self.neighbour = xavier_linear(width + 1, hidden)
        self.mix = xavier_linear(3 * hidden, hidden)
        self.out = xavier_linear(hidden, 1)

    def forward(self, item: Tensor, category: Tensor, scalars: Tensor) -> Tensor:
        frequency, distance, neighbour_distance = scalars.unsqueeze(2)  # [N, 1] each
        parts = [
            self.frequency(torch.cat([category, frequency], dim=1)),
            self.neighbour(torch.cat([category, neighbour_distance], dim=1)),
            self.item(torch.cat([category, item, distance], dim=1)),
        ]
        return self.out(self.mix(torch.cat(parts, dim=1).relu()).relu()).squeeze(1)


def _prior_keys(features: ItemFeatures) -> Tensor:
    return torch.stack([features.frequency, features.distance, features.neighbour_distance])


class PaperWeightNet(nn.Module):
    """The weight net and the priors as printed (Eq. 2-15), for embeddings of `width` numbers."""

    def __init__(self, width: int, hidden: int = 32, priors: bool = True) -> None:
        super().__init__()
        self._priors = priors
        self.weigher = _ItemWeigher(width, hidden)
        self.frequency_score = xavier_linear(1 + width, 1)
        self.distance_score = xavier_linear(1 + 2 * width, 1)
        self.neighbour_score = xavier_linear(1 + width, 1)

    def forward(self, features: ItemFeatures) -> Weighting:
        keys = _prior_keys(features)
        weights = features.trusting(self.weigher(features.item, features.category, keys).sigmoid())
        if not self._priors or not torch.is_grad_enabled():
            return Weighting(weights, weights)
        with_category = torch.cat([weights[:, None], features.category], dim=1)
        with_item = torch.cat([weights[:, None], features.item, features.category], dim=1)
        scores = [
            self.frequency_score(with_category).sigmoid(),  # Eq. 8
            self.distance_score(with_item).relu(),  # Eq. 10
            self.neighbour_score(with_category).relu(),  # Eq. 12
        ]
        return Weighting(
            weights, weights, prior_order_loss(torch.cat(scores, dim=1).T, keys, features.target)
        )


class PriorWeightNet(nn.Module):
    """The default weight net, for embeddings of `width` numbers.

    Its priors score a row by its weight alone. The printed ones pass the weight through a free layer, which
    can learn either sign.

    `anchored` is for features whose distance is minus a logit margin. The net then learns a bounded correction to
    a rule that follows how noisy the data is. The priors only order rows, so left alone they push the lower half
    of every category down, even when all its labels are right.
    """

    def __init__(
        self,
        width: int,
        hidden: int = 32,
        priors: bool = True,
        anchored: bool = False,
        prior_coefficients: tuple[float, float, float] = (0.1, 1.0, 0.03),
    ) -> None:
        super().__init__()
        self.weigher = _ItemWeigher(width, hidden)
        self.moments = RunningMean(2, 3, 1)  # the mean and the mean square of each scalar input
        self.agreement = RunningMean()  # the share of rows whose given label is the model's first choice
        self._priors, self._anchored, self._prior_coefficients = priors, anchored, prior_coefficients

    def _anchor(self, distance: Tensor) -> Tensor:
        """The logit of the weight before the correction: about 3 at a margin of 0 on clean data, 1 on noisy."""
        agreement = self.agreement((distance < 0).to(distance.dtype).mean())
        return (0.5 + 2 * agreement.logit(eps=1e-3)).clamp(1, 3.5) - distance

    def forward(self, features: ItemFeatures) -> Weighting:
        keys = _prior_keys(features._replace(frequency=features.frequency.clamp_min(1).log()))
        mean, mean_square = self.moments(torch.stack([keys, keys.square()]).mean(2, keepdim=True))
        scalars = (keys - mean) * ((mean_square - mean.square()).clamp_min(0) + 1e-4).rsqrt()
        learned = self.weigher(F.normalize(features.item), F.normalize(features.category), scalars)
        logits = self._anchor(features.distance) + learned.tanh() if self._anchored else learned
        weights = features.trusting(logits.sigmoid())

        coefficients = _with_mean_one(weights)
        if features.has_soft_label is not None:
            # What the given label loses goes to the model's own label.
            given = weights.where(features.has_soft_label, coefficients)
            coefficients = torch.stack([given, (1 - weights) * features.has_soft_label], dim=1)
        if not self._priors or not torch.is_grad_enabled():
            return Weighting(weights, coefficients)
        scores = (_PRIOR_SHARPNESS * weights).expand(3, -1)
        penalty = prior_order_loss(scores, keys, features.target, coefficients=self._prior_coefficients)
        return Weighting(weights, coefficients, penalty)
