"""Judges each row's label with a trained model and its history."""

from typing import NamedTuple

import numpy as np
import torch
from scipy.special import logit

from pgmwn_fast.methods.categorize import CategorizeJob, Examples
from pgmwn_fast.methods.history import PastVisits
from pgmwn_fast.models.saved import TrainedModel
from pgmwn_fast.ops._weighting.history import label_margins

_NGRAM_FACTOR = 6.0  # on an SVM's score, beside the network's margin in logits
_SUREST = 1e-12  # of a suspicion, from 0 and from 1


class Audit(NamedTuple):
    """One entry per row of the catalogue."""

    weights: np.ndarray
    suspicions: np.ndarray
    suggestions: np.ndarray
    """Category indices."""

    def most_suspect_first(self) -> np.ndarray:
        return np.argsort(-self.suspicions, kind="stable")

    def suspects(self, labels: np.ndarray) -> np.ndarray:
        """Lists the rows for which the model prefers another category than their label, most suspect first."""
        rows = np.flatnonzero((self.suspicions > 0.5) & (self.suggestions != labels))
        return rows[np.argsort(-self.suspicions[rows], kind="stable")]

    def with_second_opinion(self, rows: np.ndarray, ngram_scores: np.ndarray) -> "Audit":
        """Ranks `rows` by the n-gram model's scores for their labels too. The same suspicions are dealt out anew."""
        is_open = self.suspicions[rows] > 0  # a reviewed row has none
        rows, suspicions = rows[is_open], self.suspicions.copy()
        doubts = logit(suspicions[rows].clip(_SUREST, 1 - _SUREST)) - _NGRAM_FACTOR * ngram_scores[is_open]
        suspicions[rows] = _spread_like(suspicions[rows], doubts)
        return self._replace(suspicions=suspicions)


@torch.no_grad()
def audit_labels(
    trained: TrainedModel, job: CategorizeJob, examples: Examples, training_rows: np.ndarray
) -> tuple[Audit, PastVisits]:
    """Gives each row a weight, a suspicion and a suggestion. Each rank runs a share, and all get the whole.

    Training rows are judged with their history, since by the end the model may have memorised a wrong label.
    Also returns each row's past, for the stages that follow. For the other rows, that is this one visit.
    """
    model, size = trained.classifier, len(examples.targets)
    weight_net, history = job.reweighter.weight_net.eval(), job.objective.history
    audit = Audit(np.zeros(size), np.zeros(size), np.zeros(size, dtype=np.int64))
    training_past = history.past()
    past = PastVisits(*(np.zeros((size, *column.shape[1:]), column.dtype) for column in training_past))
    other_rows = np.delete(np.arange(size), training_rows)
    for all_rows, has_history in ((training_rows, True), (other_rows, False)):
        share = job.ranks.share(len(all_rows))
        own_rows = all_rows[share]
        for batch, output in model.infer(examples.tokens.select(own_rows)):
            rows = own_rows[batch]
            target = torch.from_numpy(examples.targets[rows]).to(model.device)
            logits = model.head.scale * output.scores
            margins, probabilities = label_margins(logits, target), logits.softmax(1)
            if has_history:
                in_history = torch.arange(len(rows), device=model.device) + share.start + batch.start
                margins, probabilities = history.blend(in_history, margins, probabilities)
            else:
                top = probabilities.topk(past.categories.shape[1])
                past.visits[rows], past.margin_sums[rows] = 1, margins.cpu().numpy()
                past.probabilities[rows], past.categories[rows] = (part.cpu().numpy() for part in top)
            weights = weight_net(job.objective.describe(output, target, margins)).weights
            audit.weights[rows] = weights.cpu().numpy()
            audit.suspicions[rows] = (-margins).double().sigmoid().cpu().numpy()
            audit.suggestions[rows] = (probabilities.log() + model.head.shift).argmax(1).cpu().numpy()
    audit, past = Audit(*map(job.ranks.summed, audit)), PastVisits(*map(job.ranks.summed, past))
    for column, values in zip(past, training_past, strict=True):
        column[training_rows] = values

    # A model is less sure of rows that it has not seen. Left so, the rows with most to teach would get no weight.
    visited = training_rows[training_past.visits > 0]
    audit.weights[other_rows] = _spread_like(audit.weights[visited], audit.weights[other_rows])
    mean_margins = past.margin_sums[visited] / past.visits[visited]
    past.margin_sums[other_rows] = _spread_like(mean_margins, past.margin_sums[other_rows])

    is_reviewed = examples.is_reviewed
    if is_reviewed is not None:
        audit.weights[is_reviewed] = audit.weights[is_reviewed].clip(min=1)
        audit.suspicions[is_reviewed] = 0
        audit.suggestions[is_reviewed] = examples.targets[is_reviewed]
    return audit, past


def _spread_like(reference: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Replaces each of `values` by the quantile of `reference` at its rank. Equal values stay equal."""
    ordered = np.sort(values)
    ranks = (np.searchsorted(ordered, values) + np.searchsorted(ordered, values, side="right")) / 2
    return np.sort(reference)[(ranks / max(len(values), 1) * len(reference)).astype(int)]
