"""Adversarial weight perturbation (AWP), as in Eq. 1 of MetaSoul."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class WeightPerturbation:
    """Each parameter moves up its gradient by `gamma` times its own norm, and no entry by over `epsilon` of itself."""

    gamma: float = 5e-5
    epsilon: float = 1e-2
    loss_fn: Callable[[Any, Any], Any] | None = None
    """For the second pass, if the step's own `loss_fn` must not see a batch twice."""

    @torch.no_grad()
    def overwrite(self, gradient: Tensor, weights: Tensor) -> Tensor:
        """Turns `gradient` into the perturbed weights, so that they need no memory of their own."""
        size = gradient.norm()
        gradient.mul_((self.gamma * weights.norm() / size).where(size > 0, 0))
        bound = weights.abs().mul_(self.epsilon)
        return gradient.clamp_max_(bound).clamp_min_(bound.neg_()).add_(weights)
