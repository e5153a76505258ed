"""Scores a trained model on labelled rows, and judges their labels."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from pgmwn_fast.data.catalogue import Catalogue, category_indices
from pgmwn_fast.data.token_cache import cached_tokens
from pgmwn_fast.methods.categorize import CategorizeJob, Examples
from pgmwn_fast.models.saved import TrainedModel
from pgmwn_fast.ops._weighting.history import label_margins
from pgmwn_fast.report.audit import Audit
from pgmwn_fast.report.metrics import Predictions, classification_metrics
from pgmwn_fast.report.ranking import relevance_metrics
from pgmwn_fast.tasks.ensemble import Ensemble
from pgmwn_fast.training.ranks import Ranks

logger = logging.getLogger(__name__)


def label_indices(catalogue: Catalogue, categories: Sequence[str], name: str) -> np.ndarray:
    """A label that the model lacks gets an index past its last category, so it can only count as an error."""
    targets = category_indices(catalogue.labels, categories)
    if skipped := catalogue.rows_read - len(catalogue):
        logger.info(
            "%s: skipped %d of %d rows, which have no text or no label.", name, skipped, catalogue.rows_read
        )
    if len(unknown := np.flatnonzero(targets >= len(categories))):
        example = catalogue.labels[unknown[0]]
        logger.warning(
            "%s: %d rows have a label unseen in training, such as %r.", name, len(unknown), example
        )
    return targets


def to_examples(model: TrainedModel, catalogue: Catalogue, name: str) -> Examples:
    targets = label_indices(catalogue, model.card.categories, name)
    is_reviewed = None if catalogue.reviewed is None else np.array(catalogue.reviewed)
    tokens = cached_tokens(model.tokenizer, catalogue.titles, model.card.max_tokens, catalogue.queries)
    return Examples(tokens, targets, is_reviewed)


def score_catalogue(
    models: Ensemble, catalogue: Catalogue, targets: np.ndarray, gains: Sequence[float] | None
) -> tuple[dict[str, Any], Predictions]:
    # Filled in place: small results kept between the large chunks would fragment the heap by a gigabyte.
    predictions = Predictions(targets, np.empty(len(targets), np.int64), np.empty(len(targets), np.float32))
    every, end = [], 0
    for probabilities in models.probabilities(catalogue.texts):
        rows = slice(end, end := end + len(probabilities))
        predictions.confidences[rows], predictions.categories[rows] = probabilities.max(1)
        every += [probabilities.numpy()] if catalogue.queries else []
    if catalogue.queries:
        return relevance_metrics(catalogue.texts, targets, np.concatenate(every), gains), predictions
    return classification_metrics(targets, predictions.categories), predictions


def suggest_labels(model: TrainedModel, unlabelled: Catalogue | None) -> Predictions:
    tokens = model.tokenize(unlabelled.titles, unlabelled.queries) if unlabelled else model.tokenize([])
    if len(tokens):
        logger.info("Suggesting labels for the %d rows that have none.", len(tokens))
    confidences, categories = model.top_categories(tokens)
    return Predictions(np.full(len(tokens), -1), categories[:, 0].numpy(), confidences[:, 0].numpy())


def score(model: TrainedModel, examples: Examples, ranks: Ranks) -> dict[str, float] | None:
    """Each row is run by one rank, and all get the scores."""
    if not (size := len(examples.targets)):
        return None
    chosen, own = np.zeros(size, dtype=np.int64), ranks.share(size)
    chosen[own] = model.top_categories(examples.tokens.select(own))[1][:, 0]
    return classification_metrics(examples.targets, ranks.summed(chosen))


@torch.no_grad()
def audit_labels(
    trained: TrainedModel, job: CategorizeJob, examples: Examples, training_rows: np.ndarray
) -> Audit:
    """Training rows are judged with their history, since by the end the model may have memorised a wrong label."""
    model, size = trained.classifier, len(examples.targets)
    audit = Audit(np.zeros(size), np.zeros(size), np.zeros(size, dtype=np.int64))
    weight_net, history = job.reweighter.weight_net.eval(), job.objective.history
    for side in (training_rows, np.delete(np.arange(size), training_rows)):
        part = examples.select(rows := side[own := job.ranks.share(len(side))])
        for batch, output in model.infer(part.tokens):
            target = torch.from_numpy(part.targets[batch]).to(model.device)
            logits = model.head.scale * output.scores
            margins, probabilities = label_margins(logits, target), logits.softmax(1)
            if side is training_rows:
                indices = torch.arange(len(target), device=model.device) + own.start + batch.start
                margins, probabilities = history.blend(indices, margins, probabilities)
            weights = weight_net(job.objective.describe(output, target, margins)).weights
            suggestions = (probabilities.log() + model.head.shift).argmax(1)
            for column, values in zip(
                audit, (weights, (-margins).double().sigmoid(), suggestions), strict=True
            ):
                column[rows[batch]] = values.cpu().numpy()
    audit = Audit(*map(job.ranks.summed, audit))
    if (is_reviewed := examples.is_reviewed) is not None:
        audit.weights[is_reviewed] = audit.weights[is_reviewed].clip(min=1)
        audit.suspicions[is_reviewed], audit.suggestions[is_reviewed] = 0, examples.targets[is_reviewed]
    return audit
