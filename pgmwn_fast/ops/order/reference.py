"""Defines the order losses in plain torch. The kernels are tested against this, and fall back to it.

It differentiates to any order, reads no value back to the host and has static shapes. The public function has
checked its arguments.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

# Matches `Pairs` in csrc/cpu/order.h and the Triton kernel.
ALL_PAIRS, WITHIN_GROUPS, ACROSS_GROUPS = 0, 1, 2

# softplus(x) equals x beyond this even in float64, which torch's default of 20 does not give.
_SOFTPLUS_THRESHOLD = 50


def order_loss(
    scores: Tensor, keys: Tensor, group: Tensor | None, pairs: Sequence[int], coefficients: Sequence[float]
) -> Tensor:
    """scores and keys [P, N], group [N]; one rule for pairs and one coefficient for each of the P orders."""
    terms = []
    for score, key, rule, coefficient in zip(scores, keys, pairs, coefficients, strict=True):
        allowed = key[:, None] > key[None, :]
        if group is not None and rule != ALL_PAIRS:
            same_group = group[:, None] == group[None, :]
            allowed = allowed & (same_group if rule == WITHIN_GROUPS else ~same_group)
        # Masked before softplus too, or a non-finite score outside every pair would reach the gradient.
        gaps = torch.where(allowed, score[:, None] - score[None, :], 0.0)
        penalties = torch.where(allowed, F.softplus(gaps, threshold=_SOFTPLUS_THRESHOLD), 0.0)
        terms.append(coefficient * penalties.sum() / allowed.sum().clamp(min=1))
    return sum(terms[1:], terms[0])
