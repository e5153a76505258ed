"""The losses of item categorization."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pgmwn_fast.data.packing import TokenBatch
from pgmwn_fast.meta.features import ItemFeatures, describe_items, label_margins
from pgmwn_fast.models.classifier import Classifier, Scores
from pgmwn_fast.ops import ldam_margins, weighted_ldam_loss
from pgmwn_fast.settings import Settings
from pgmwn_fast.tasks.history import RowHistory


class Batch(NamedTuple):
    titles: TokenBatch
    target: Tensor
    rows: Tensor
    """Each title's index in its data set."""


class Objective(nn.Module):
    class_counts: Tensor
    margins: Tensor

    def __init__(self, settings: Settings, class_counts: Tensor, live_names: TokenBatch | None) -> None:
        super().__init__()
        self._recipe = recipe = settings.recipe
        self._live_names = live_names
        max_margin = recipe.max_margin if settings.method == "pgmwn-ldam" else 0.0
        self.register_buffer("class_counts", class_counts.float())
        self.register_buffer("margins", ldam_margins(class_counts, max_margin).float())
        self.history = RowHistory(int(class_counts.sum()), len(class_counts))

    def _given_label_losses(self, model: Classifier, batch: Batch) -> tuple[Tensor, Scores]:
        output = model(batch.titles, self._live_names)
        scale = model.head.scale
        return weighted_ldam_loss(
            output.scores, batch.target, self.margins, scale=scale, reduction="none"
        ), output

    def meta_losses(self, model: Classifier, batch: Batch) -> Tensor:
        return self._given_label_losses(model, batch)[0]

    def training_losses(self, model: Classifier, batch: Batch) -> tuple[Tensor, ItemFeatures]:
        """[N], or with soft labels [N, 2]: the loss on the given label, and on the model's own."""
        losses, output = self._given_label_losses(model, batch)
        logits = model.head.scale * output.scores
        with torch.no_grad():
            was_seen = self.history.visits[batch.rows] > 0
            margins, probabilities = self.history.visit(
                batch.rows, label_margins(logits, batch.target), logits.softmax(1)
            )
        features = self.describe(output, batch.target, margins)
        if not self._recipe.soft_labels:
            return losses, features
        # Both sides discount large categories, or the model's own labels would drain the small ones.
        soft_labels = F.normalize(probabilities.square() / self.class_counts, p=1)
        soft_losses = F.cross_entropy(logits - 0.5 * self.class_counts.log(), soft_labels, reduction="none")
        return torch.stack([losses, soft_losses], dim=1), features._replace(has_soft_label=was_seen)

    def describe(self, output: Scores, target: Tensor, mean_margins: Tensor) -> ItemFeatures:
        distance = -mean_margins if self._recipe.use_history else None
        return describe_items(output.items, output.categories, target, self.class_counts, distance)
