"""Chooses, on held-out rows, which rows the n-gram model may answer alone under `--fast`."""

from dataclasses import replace

import numpy as np
import torch

from pgmwn_fast.inference.acceptance import confidence_limits
from pgmwn_fast.inference.calibration import fit_temperature
from pgmwn_fast.inference.new_rows import Sample
from pgmwn_fast.inference.predictor import Encoded, Predictor, leaders
from pgmwn_fast.models.saved import Shortcut

# Of the 0.5 points that --fast may cost. The rest is for int8, and for new rows that differ from the held-out ones.
_ACCURACY_BUDGET = 0.003
# Counts as lost before any row is seen, so that a few held-out rows cannot vouch for a shortcut.
_UNSEEN_LOSS = 0.5
# Of a changed answer. Where the two models disagree, the whole one is right more often than its own chances say.
_LEAST_LOSS = 0.5
_USUAL_SCALE = 6.0
_MOST_ROWS = 20_000


def fit_shortcut(predictor: Predictor, rows: Encoded, sample: Sample) -> Shortcut | None:
    """Finds the lowest margin that stays within the budget, and calibrates the answers that it gives.

    `predictor` is calibrated already. Returns None if the model has no n-grams, or the rows are too few.
    """
    model = predictor.model
    if model.ngrams is None:
        return None
    sample = sample.at_most(_MOST_ROWS)
    margins, losses = _margins_and_losses(predictor, rows, sample)
    surest_first = np.argsort(-margins, kind="stable")
    lost = _UNSEEN_LOSS + np.cumsum((losses * sample.weights)[surest_first])
    affordable = int(np.searchsorted(lost, _ACCURACY_BUDGET * sample.weights.sum()))
    if affordable == 0:
        return None

    # A text of unknown words scores like an empty one, and must reach the encoder.
    (of_no_words,), _ = leaders(torch.from_numpy(model.ngrams.scores(model.tokenize([""]))), None)
    min_margin = max(margins[surest_first[affordable - 1]], of_no_words + 1e-3)
    shortcut = Shortcut(float(min_margin), _USUAL_SCALE)
    temperature = fit_temperature(Predictor(model, shortcut), rows, sample.select(margins >= min_margin))
    shortcut = replace(shortcut, scale=_USUAL_SCALE * model.card.temperature / temperature)
    found = sample.predictions(Predictor(model, shortcut), rows)
    return replace(shortcut, confidence_limits=confidence_limits(sample.for_limits(found)))


def _margins_and_losses(predictor: Predictor, rows: Encoded, sample: Sample) -> tuple[np.ndarray, np.ndarray]:
    """Returns each row's n-gram margin, and the chance of a right answer that it loses by the n-gram model's choice.

    The chances are the whole model's. Counting the labels that the two get right would be several times as noisy.
    """
    margins, losses = np.empty((2, len(sample.rows)), np.float32)
    for chunk, logits in sample.logits(predictor, rows):
        ngram_scores = predictor.ngram_scores(rows.tokens.select(sample.rows[chunk]))
        assert ngram_scores is not None
        margins[chunk], chosen = leaders(ngram_scores, sample.hidden[chunk])
        chances = predictor.softmax(logits).cpu().numpy()
        gaps = chances.max(1) - chances[np.arange(len(chances)), chosen]
        losses[chunk] = np.where(gaps > 0, gaps.clip(min=_LEAST_LOSS), 0)
    return margins, losses
