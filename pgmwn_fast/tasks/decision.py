"""Fits what turns a trained classifier's scores into predictions: the n-gram model and the temperature."""

from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F

from pgmwn_fast.data.tokens import Tokens
from pgmwn_fast.methods.categorize import CategorizeJob, Examples
from pgmwn_fast.models.saved import TrainedModel

_CALIBRATION_ROWS = 4000
_LOG_TEMPERATURES = torch.linspace(-1.5, 2.5, 81)
_PULL_TO_ONE = 2.0  # a few validation rows, all right, must not make the model certain


def add_ngrams(
    model: TrainedModel, job: CategorizeJob, training: Examples, names: Tokens, weights: np.ndarray
) -> None:
    """Rows count by their learned `weights`, and each category's name is one more row of it."""
    from pgmwn_fast.methods.ngram_fitting import fit_ngrams  # scikit-learn would delay the first step

    rivals, own = job.objective.history.likeliest_categories(training.targets), np.arange(len(names))
    model.ngrams = fit_ngrams(
        training.tokens.followed_by(names),
        np.concatenate([training.targets, own]),
        np.concatenate([weights, np.ones(len(own))]),
        np.concatenate([rivals, own[:, None].repeat(rivals.shape[1], axis=1)]),
        job.seed,
    )
    model.card = replace(model.card, ngram_weight=job.recipe.ngram_weight)
    model.classifier.head.shift.zero_()  # the n-gram model's balanced classes favour the tail already


def calibrate(model: TrainedModel, valid: Examples) -> None:
    """Takes the temperature at which the first choice's confidence best foretells whether it is right."""
    valid = valid.select(np.random.default_rng(0).permutation(len(valid.targets))[:_CALIBRATION_ROWS])
    losses, temperatures = _PULL_TO_ONE * _LOG_TEMPERATURES.square(), _LOG_TEMPERATURES.exp().tolist()
    for rows, logits in model.logits(valid.tokens):
        best, chosen = logits.max(1, keepdim=True)
        is_right = chosen.cpu() == torch.from_numpy(valid.targets[rows, None])
        gaps = logits - best
        confidences = torch.stack([1 / (gaps / value).exp().sum(1) for value in temperatures], dim=1).cpu()
        # The clamp bounds what one wrong validation label can cost.
        losses += F.binary_cross_entropy(
            confidences.clamp_max(0.999), is_right.expand_as(confidences).float(), reduction="none"
        ).sum(0)
    model.card = replace(model.card, temperature=temperatures[int(losses.argmin())])
