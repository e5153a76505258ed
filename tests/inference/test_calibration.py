from dataclasses import replace

import numpy as np
import pytest
import torch

from pgmwn_fast.data.reading import Reading
from pgmwn_fast.data.tokens import Tokens
from pgmwn_fast.inference.calibration import fit_temperature
from pgmwn_fast.inference.new_rows import Sample
from pgmwn_fast.inference.predictor import Predictor
from pgmwn_fast.models.saved import ModelCard, TrainedModel


class KnownLogits(Predictor):
    """Title i is the single token i, and has row i of the model's `classifier` as its logits."""

    def logits(self, chunk, hidden=None):
        return self.model.classifier[chunk.flatten()[0]]


def calibrated(logits, targets):
    rows, categories = logits.shape
    model = TrainedModel(logits, None, ModelCard("cosine", "mean", 64, Reading(), range(categories)))
    predictor, titles = KnownLogits(model), Tokens.of(np.arange(rows), np.ones(rows, dtype=int))
    model.card = replace(model.card, temperature=fit_temperature(predictor, titles, Sample.of(targets)))
    return model, predictor.answers(titles)


@pytest.mark.parametrize("temperature", [0.5, 1.0, 4.0])
def test_confidence_is_the_share_that_is_right(temperature):
    torch.manual_seed(0)
    true_logits = 3 * torch.randn(5000, 30)
    targets = torch.multinomial(true_logits.softmax(1), 1)[:, 0].numpy()
    model, (chosen, confidences) = calibrated(temperature * true_logits, targets)
    assert model.card.temperature == pytest.approx(temperature, rel=0.1)
    for part in np.split(confidences.argsort(), 4):
        assert abs(confidences[part].mean() - (chosen == targets)[part].mean()) < 0.04


def test_a_few_right_rows_do_not_make_the_model_certain():
    _, (_, confidences) = calibrated(torch.eye(3), np.arange(3))
    assert confidences.max() < 0.8
