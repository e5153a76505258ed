"""Scores a trained model on labelled rows, and judges their labels."""

import logging

import numpy as np
import torch

from pgmwn_fast.data.catalogue import Catalogue, category_indices
from pgmwn_fast.meta.features import label_margins
from pgmwn_fast.models.saved import TrainedModel
from pgmwn_fast.report.audit import Audit
from pgmwn_fast.report.metrics import classification_metrics
from pgmwn_fast.tasks.categorize import CategorizeJob, Examples

logger = logging.getLogger(__name__)


def to_examples(model: TrainedModel, catalogue: Catalogue, name: str) -> Examples:
    """A label that the model lacks gets an index past its last category, so it can only count as an error."""
    categories = model.card.categories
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
    return Examples(model.tokenize(catalogue.titles), targets)


def score(model: TrainedModel, examples: Examples | None) -> dict[str, float] | None:
    if examples is None or not len(examples.targets):
        return None
    _, best = model.top_categories(examples.tokens)
    return classification_metrics(examples.targets, best[:, 0].numpy())


@torch.no_grad()
def audit_labels(
    trained: TrainedModel, job: CategorizeJob, examples: Examples, training_rows: np.ndarray
) -> Audit:
    """Training rows are judged with their history, since by the end the model may have memorised a wrong label."""
    model, size = trained.classifier, len(examples.targets)
    audit = Audit(np.empty(size), np.empty(size), np.empty(size, dtype=np.int64))
    weight_net, history = job.reweighter.weight_net.eval(), job.objective.history
    for rows in (training_rows, np.setdiff1d(np.arange(size), training_rows)):
        part = examples.select(rows)
        for batch, output in model.infer(part.tokens):
            target = torch.from_numpy(part.targets[batch]).to(model.device)
            logits = model.head.scale * output.scores
            margins, probabilities = label_margins(logits, target), logits.softmax(1)
            if rows is training_rows:
                indices = torch.arange(len(target), device=model.device) + batch.start
                margins, probabilities = history.blend(indices, margins, probabilities)
            weights = weight_net(job.objective.describe(output, target, margins)).weights
            suggestions = (probabilities.log() + model.head.shift).argmax(1)
            for column, values in zip(
                audit, (weights, (-margins).double().sigmoid(), suggestions), strict=True
            ):
                column[rows[batch]] = values.cpu().numpy()
    return audit
