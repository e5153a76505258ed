"""The meta step and the weight nets. Nothing here knows about text."""

from pgmwn_fast.meta.features import ItemFeatures, describe_items
from pgmwn_fast.meta.perturbation import WeightPerturbation
from pgmwn_fast.meta.reweighter import Reweighter, StepResult
from pgmwn_fast.meta.weight_nets import (
    LossWeightNet,
    NoiseWeightNet,
    PaperWeightNet,
    PriorWeightNet,
    Weighting,
)

__all__ = [
    "ItemFeatures",
    "LossWeightNet",
    "NoiseWeightNet",
    "PaperWeightNet",
    "PriorWeightNet",
    "Reweighter",
    "StepResult",
    "WeightPerturbation",
    "Weighting",
    "describe_items",
]
