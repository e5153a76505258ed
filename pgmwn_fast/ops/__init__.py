"""Fused losses and distances for reweighted training. Importing this loads torch and nothing heavier."""

from pgmwn_fast.ops.dispatch import backends
from pgmwn_fast.ops.ldam import ldam_margins, weighted_ldam_loss
from pgmwn_fast.ops.modules import PairwiseOrderLoss, PriorOrderLoss, WeightedLDAMLoss
from pgmwn_fast.ops.nearest import nearest_category_distance
from pgmwn_fast.ops.order import pairwise_order_loss, prior_order_loss
from pgmwn_fast.ops.verify import verify_kernels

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
