"""Defines what a run returns."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pgmwn_fast.config import TrainConfig
from pgmwn_fast.data.splits import Splits
from pgmwn_fast.inference.evaluation import Evaluation
from pgmwn_fast.inference.predictor import Answers, Predictor
from pgmwn_fast.methods.audit import Audit
from pgmwn_fast.pipeline.relabelling import Relabelling
from pgmwn_fast.pipeline.survey import Candidates


@dataclass(frozen=True)
class TrainResult:
    """The model and all that was found while training it. `writers` turns it into files."""

    config: TrainConfig
    """The run's options, with the encoder that was chosen."""
    splits: Splits
    predictor: Predictor
    valid: Evaluation | None
    test: Evaluation | None
    audit: Audit
    """Of every row of `splits.data`."""
    likeliest: np.ndarray
    """[n, k] each of those rows' likeliest categories."""
    relabelling: Relabelling | None
    """What the label model found, if it ran."""
    candidates: Candidates | None
    """For the review queue, if a sample was embedded before training."""
    suggestions: Answers
    """For the rows with no label."""
    metrics: dict[str, Any]
    """What `metrics.json` holds: the scores, each epoch's history and the settings."""
