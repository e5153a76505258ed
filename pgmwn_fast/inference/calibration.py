"""Chooses the temperature that turns a model's logits into honest confidences."""

import torch
import torch.nn.functional as F

from pgmwn_fast.data.tokens import Tokens
from pgmwn_fast.inference.new_rows import Sample
from pgmwn_fast.inference.predictor import Encoded, Predictor

_CALIBRATION_ROWS = 4000
_LOG_TEMPERATURES = torch.linspace(-1.5, 2.5, 81)
_PULL_TO_ONE = 2.0  # a few validation rows, all right, must not make the model certain


def fit_temperature(predictor: Predictor, rows: Tokens | Encoded, sample: Sample) -> float:
    """Finds the temperature at which the first choice's confidence best foretells whether it is right."""
    sample = sample.at_most(_CALIBRATION_ROWS)
    losses, temperatures = _PULL_TO_ONE * _LOG_TEMPERATURES.square(), _LOG_TEMPERATURES.exp().tolist()
    for chunk, logits in sample.logits(predictor, rows):
        best, chosen = logits.max(1, keepdim=True)
        is_right = chosen.cpu() == torch.from_numpy(sample.targets[chunk, None])
        gaps = logits - best
        confidences = torch.stack([1 / (gaps / value).exp().sum(1) for value in temperatures], dim=1).cpu()
        # The clamp bounds what one wrong validation label can cost.
        losses += F.binary_cross_entropy(
            confidences.clamp_max(0.999),
            is_right.expand_as(confidences).float(),
            torch.from_numpy(sample.weights[chunk, None]).float(),
            reduction="none",
        ).sum(0)
    return temperatures[int(losses.argmin())]
