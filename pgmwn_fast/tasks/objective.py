"""The losses of item categorization."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pgmwn_fast.data.packing import TokenBatch
from pgmwn_fast.meta.features import ItemFeatures, describe_items, label_margins
from pgmwn_fast.models.classifier import Classifier
from pgmwn_fast.models.heads import Head, Scores
from pgmwn_fast.ops import ldam_margins, weighted_ldam_loss
from pgmwn_fast.recipes import Recipe
from pgmwn_fast.tasks.history import RowHistory

_TEMPERATURE_RATE = 0.2
_LOG_TEMPERATURE_LIMIT = math.log(20)


class Batch(NamedTuple):
    titles: TokenBatch
    target: Tensor
    rows: Tensor
    """Each title's index in its data set."""


class Objective(nn.Module):
    class_counts: Tensor
    margins: Tensor
    log_temperatures: Tensor | None

    def __init__(
        self, recipe: Recipe, head: Head, class_counts: Tensor, live_names: TokenBatch | None
    ) -> None:
        super().__init__()
        self._recipe, self._scale, self._live_names = recipe, head.scale, live_names
        rows = int(class_counts.sum())
        self.register_buffer("class_counts", class_counts.float())
        self.register_buffer("margins", ldam_margins(class_counts, head.max_margin * recipe.ldam).float())
        self.register_buffer("log_temperatures", torch.zeros(rows) if recipe.data_parameters else None)
        self.history = RowHistory(rows, len(class_counts))

    def _base_losses(self, scores: Tensor, target: Tensor) -> Tensor:
        return weighted_ldam_loss(scores, target, self.margins, scale=self._scale, reduction="none")

    def meta_losses(self, model: Classifier, batch: Batch) -> Tensor:
        return self._base_losses(model(batch.titles, self._live_names).scores, batch.target)

    def training_losses(self, model: Classifier, batch: Batch) -> tuple[Tensor, ItemFeatures]:
        """[N], or with soft labels [N, 2]: the loss on the given label, and on the model's own."""
        output = model(batch.titles, self._live_names)
        losses = self._base_losses(self._tempered(output.scores, batch), batch.target)
        logits = self._scale * output.scores
        with torch.no_grad():
            was_seen = self.history.visits[batch.rows] > 0
            margins, probabilities = self.history.visit(
                batch.rows, batch.target, label_margins(logits, batch.target), logits.softmax(1)
            )
        features = self.describe(output, batch.target, margins)
        if not self._recipe.soft_labels:
            return losses, features
        # Both sides discount large categories, or the model's own labels would drain the small ones.
        soft_labels = F.normalize(probabilities.square() / self.class_counts, p=1)
        soft_losses = F.cross_entropy(logits - 0.5 * self.class_counts.log(), soft_labels, reduction="none")
        return torch.stack([losses, soft_losses], dim=1), features._replace(has_soft_label=was_seen)

    def _tempered(self, scores: Tensor, batch: Batch) -> Tensor:
        """Data parameters (Saxena et al. 2019): divides by each row's temperature, which then takes an SGD step."""
        if self.log_temperatures is None:
            return scores
        logarithms = self.log_temperatures[batch.rows].requires_grad_()
        temperatures = logarithms.exp()[:, None]
        (slopes,) = torch.autograd.grad(
            self._base_losses(scores.detach() / temperatures, batch.target).sum(), logarithms
        )
        stepped = logarithms.detach() - _TEMPERATURE_RATE * slopes
        self.log_temperatures[batch.rows] = stepped.clamp(-_LOG_TEMPERATURE_LIMIT, _LOG_TEMPERATURE_LIMIT)
        return scores / temperatures.detach()

    def describe(self, output: Scores, target: Tensor, mean_margins: Tensor) -> ItemFeatures:
        distance = self.history.distances(mean_margins, target) if self._recipe.use_history else None
        if self._recipe.weighting == "superloss":
            distance = self._base_losses(output.scores.detach(), target)
        return describe_items(output.items, output.categories, target, self.class_counts, distance)
