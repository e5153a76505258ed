"""Fused losses and distances for reweighted training. Importing this loads torch and nothing heavier."""

from .dispatch import backends
from .ldam import ldam_margins, weighted_ldam_loss
from .modules import PairwiseOrderLoss, PriorOrderLoss, WeightedLDAMLoss
from .nearest import nearest_category_distance
from .order import pairwise_order_loss, prior_order_loss
from .verify import verify_kernels

__all__ = [
    "PairwiseOrderLoss",
    "PriorOrderLoss",
    "WeightedLDAMLoss",
    "backends",
    "ldam_margins",
    "nearest_category_distance",
    "pairwise_order_loss",
    "prior_order_loss",
    "verify_kernels",
    "weighted_ldam_loss",
]
