"""Judges each row's label with a trained model and its history."""

from typing import NamedTuple

import numpy as np
import torch

from pgmwn_fast.methods.categorize import CategorizeJob, Examples
from pgmwn_fast.models.saved import TrainedModel
from pgmwn_fast.ops._weighting.history import label_margins


class Audit(NamedTuple):
    """One entry per row of the catalogue."""

    weights: np.ndarray
    suspicions: np.ndarray
    suggestions: np.ndarray
    """Category indices."""

    def most_suspect_first(self) -> np.ndarray:
        return np.argsort(-self.suspicions, kind="stable")


@torch.no_grad()
def audit_labels(
    trained: TrainedModel, job: CategorizeJob, examples: Examples, training_rows: np.ndarray
) -> Audit:
    """Gives each row a weight, a suspicion and a suggestion. Each rank runs a share, and all get the whole.

    Training rows are judged with their history, since by the end the model may have memorised a wrong label.
    """
    model, size = trained.classifier, len(examples.targets)
    audit = Audit(np.zeros(size), np.zeros(size), np.zeros(size, dtype=np.int64))
    weight_net, history = job.reweighter.weight_net.eval(), job.objective.history
    held_out_rows = np.delete(np.arange(size), training_rows)
    for all_rows, has_history in ((training_rows, True), (held_out_rows, False)):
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
            weights = weight_net(job.objective.describe(output, target, margins)).weights
            audit.weights[rows] = weights.cpu().numpy()
            audit.suspicions[rows] = (-margins).double().sigmoid().cpu().numpy()
            audit.suggestions[rows] = (probabilities.log() + model.head.shift).argmax(1).cpu().numpy()
    audit = Audit(*map(job.ranks.summed, audit))
    is_reviewed = examples.is_reviewed
    if is_reviewed is not None:
        audit.weights[is_reviewed] = audit.weights[is_reviewed].clip(min=1)
        audit.suspicions[is_reviewed] = 0
        audit.suggestions[is_reviewed] = examples.targets[is_reviewed]
    return audit
