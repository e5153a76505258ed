"""Networks that give each training row a weight."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from pgmwn_fast.meta.features import ItemFeatures
from pgmwn_fast.ops import prior_order_loss
from pgmwn_fast.ops._encoder.embeddings import unit_rows
from pgmwn_fast.ops._weighting.weight_net import Average, item_logits, running_mean, standardize
from pgmwn_fast.ops.dispatch import LAYERS, WEIGHTING, has_triton

_PRIOR_SHARPNESS = 4.0
_GAPS = (0.1, 0.3)  # at which q starts to rise, and ends. 60 meta rows alone give a gap of about 0.13
_CERTAIN_GAP = 0.45  # it is then held for good
_GAP_RATE, _RELEASE_RATE = 0.1, 0.005
_LARGEST_Q = 0.7
_FULL_WEIGHT_SHARE = 0.2
_WIDEST_SPREAD = 5.0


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

    def _average(self) -> Average:
        return Average(self.total, self.mass, self._rate, update=self.training)

    def forward(self, values: Tensor) -> Tensor:
        """Takes in the mean of `values`, and returns the average."""
        return running_mean(self._average(), values, has_triton(WEIGHTING, values))

    def standardize(self, keys: Tensor) -> Tensor:
        """For the shape [2, K, 1]: takes in the moments of `keys` [K, N], and standardises them by the averages."""
        return standardize(self._average(), keys, has_triton(WEIGHTING, keys))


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


class NoiseWeightNet(nn.Module):
    """`Reweighter`'s default: a sample's weight [N, 1] falls as exp(-q * loss), as far as the labels look noisy.

    For cross-entropy that is the gradient of the generalised cross-entropy (Zhang and Sabuncu 2018), which resists
    wrong labels and is slow to learn hard ones. So q is 0, which is plain training, until the training loss exceeds
    the meta loss. With right labels it does not, since the model has been fitted to the training rows.

    The meta-gradient moves q by a quarter at most. It looks one step ahead, and so underrates what a wrong label
    costs once it is memorised.
    """

    gap: Tensor
    """The running mean of the training loss less the meta loss, in standard deviations of the training loss."""
    held_gap: Tensor
    """Follows `gap` up at once, and down slowly: overfitting raises the meta loss, though the labels are no better."""

    def __init__(self) -> None:
        super().__init__()
        self.correction = nn.Parameter(torch.zeros(1))
        self.register_buffer("gap", torch.zeros(()))
        self.register_buffer("held_gap", torch.zeros(()))

    @torch.no_grad()
    def observe(self, losses: Tensor, meta_loss: Tensor) -> None:
        # Untrained, all losses are alike, and one step's progress would be many standard deviations.
        spread = losses.std(correction=0).maximum(losses.mean().abs() / 3)
        gap = ((losses.mean() - meta_loss) / spread).to(self.gap)
        self.gap.lerp_(gap.clamp(-1, 1).where(gap.isfinite(), self.gap), _GAP_RATE)
        release = _RELEASE_RATE * (self.held_gap < _CERTAIN_GAP).to(gap)
        self.held_gap.lerp_(self.gap, release).clamp_min_(self.gap)

    def forward(self, losses: Tensor) -> Tensor:
        losses, (low, high) = losses.sum(1, keepdim=True), _GAPS
        q = _LARGEST_Q * ((self.held_gap - low) / (high - low)).clamp(0, 1) * (1 + self.correction.tanh() / 4)
        # The best-fitting samples share the full weight, so that none can take the step for itself.
        excess = (losses - losses.quantile(_FULL_WEIGHT_SHARE)).relu()
        nats = (losses.std(correction=0) / _WIDEST_SPREAD).clamp_min(1)  # for losses on a larger scale
        return _with_mean_one((-q * excess / nats).exp())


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
        layers = self.frequency, self.neighbour, self.item, self.mix, self.out
        parameters = [parameter for layer in layers for parameter in (layer.weight, layer.bias)]
        return item_logits(item, category, scalars, parameters, has_triton(WEIGHTING, item))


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
        weights = features.floor_trusted(self.weigher(features.item, features.category, keys).sigmoid())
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
        """Returns the weight's logit before the correction: at a margin of 0, about 3 on clean data and 1 on noisy."""
        agreement = self.agreement(distance < 0)
        return (0.5 + 2 * agreement.logit(eps=1e-3)).clamp(1, 3.5) - distance

    def forward(self, features: ItemFeatures) -> Weighting:
        keys = _prior_keys(features._replace(frequency=features.frequency.clamp_min(1).log()))
        fused = has_triton(LAYERS, keys)
        item, category = unit_rows(features.item, fused), unit_rows(features.category, fused)
        learned = self.weigher(item, category, self.moments.standardize(keys))
        logits = self._anchor(features.distance) + learned.tanh() if self._anchored else learned
        weights = features.floor_trusted(logits.sigmoid())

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
