import numpy as np
import pytest
import torch

from pgmwn_fast.data.reading import Reading
from pgmwn_fast.data.tokens import Tokens
from pgmwn_fast.methods.categorize import Examples
from pgmwn_fast.models.saved import ModelCard, TrainedModel
from pgmwn_fast.tasks.decision import add_ngrams, calibrate
from tests.tiny import TOKENIZER, demo_examples, tiny_job

CARD = ModelCard("cosine", "mean", 64, Reading(), [])


class KnownLogits(TrainedModel):
    """Title i is the single token i, and has row i of `classifier` as its logits."""

    def logits(self, titles):
        yield slice(None), self.classifier[titles.flatten()[0]]


def calibrated(logits, targets):
    model, rows = KnownLogits(logits, None, CARD), len(logits)
    examples = Examples(Tokens.of(np.arange(rows), np.ones(rows, dtype=int)), targets)
    calibrate(model, examples)
    return model, model.top_categories(examples.tokens)


@pytest.mark.parametrize("temperature", [0.5, 1.0, 4.0])
def test_confidence_is_the_share_that_is_right(temperature):
    torch.manual_seed(0)
    true_logits = 3 * torch.randn(5000, 30)
    targets = torch.multinomial(true_logits.softmax(1), 1)
    model, (confidences, chosen) = calibrated(temperature * true_logits, targets[:, 0].numpy())
    assert model.card.temperature == pytest.approx(temperature, rel=0.1)
    for part in confidences[:, 0].argsort().chunk(4):
        assert abs(confidences[part].mean() - (chosen == targets)[part].float().mean()) < 0.04


def test_a_few_right_rows_do_not_make_the_model_certain():
    _, (confidences, _) = calibrated(torch.eye(3), np.arange(3))
    assert confidences.max() < 0.8


def test_the_ngram_model_follows_the_trusted_of_two_labels_and_knows_the_names():
    job, (examples, names) = tiny_job(), demo_examples(48)
    twice = np.r_[0, 0, 2:48]
    targets = examples.targets[twice]
    targets[1] = (targets[0] + 1) % len(names)
    targets[2 : 2 + len(names)] = np.arange(len(names))
    for suspect in (0, 1):
        model = TrainedModel(job.reweighter.model, TOKENIZER, CARD)
        weights = np.where(np.arange(48) == suspect, 0.0, 1.0)
        add_ngrams(model, job, Examples(examples.tokens.select(twice), targets), names, weights)
        assert model.ngrams.scores(examples.tokens.select(twice[:1])).argmax() == targets[1 - suspect]
    assert (model.ngrams.scores(names).argmax(1) == np.arange(len(names))).all()
