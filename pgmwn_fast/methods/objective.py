"""The losses of a classifier over labels: categories, or degrees of relevance."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pgmwn_fast.data.packing import TokenBatch
from pgmwn_fast.meta.features import ItemFeatures, describe_items, label_margins
from pgmwn_fast.methods.history import RowHistory
from pgmwn_fast.methods.recipes import Recipe
from pgmwn_fast.models.classifier import Classifier
from pgmwn_fast.models.heads import Head, Scores
from pgmwn_fast.ops import ldam_margins, weighted_ldam_loss

_TEMPERATURE_RATE = 0.2
_LOG_TEMPERATURE_LIMIT = math.log(20)


class Batch(NamedTuple):
    titles: TokenBatch
    target: Tensor
    rows: Tensor
    """Each title's index in its data set."""
    part: int = 0
    """Which of this rank's micro-batches it is."""


class Visit(NamedTuple):
    """What a pass found out about each row. Those of all ranks and micro-batches are joined, and then remembered."""

    rows: Tensor
    margins: Tensor
    likeliest: tuple[Tensor, Tensor]
    log_temperatures: Tensor | None
    features: ItemFeatures


class _Guides(NamedTuple):
    """What the first pass over a part fixes for the later ones."""

    temperatures: Tensor | None
    soft_labels: Tensor | None


class Objective(nn.Module):
    class_counts: Tensor
    margins: Tensor
    log_temperatures: Tensor | None
    is_reviewed: Tensor | None

    def __init__(
        self,
        recipe: Recipe,
        head: Head,
        class_counts: Tensor,
        live_names: TokenBatch | None,
        is_reviewed: Tensor | None,
    ) -> None:
        super().__init__()
        self._recipe, self._scale, self._live_names = recipe, head.scale, live_names
        rows, labels = int(class_counts.sum()), len(class_counts)
        self.register_buffer("class_counts", class_counts.float())
        self.register_buffer("margins", ldam_margins(class_counts, head.max_margin * recipe.ldam).float())
        self.register_buffer("log_temperatures", torch.zeros(rows) if recipe.data_parameters else None)
        self.register_buffer("is_reviewed", is_reviewed, persistent=False)
        self.history = RowHistory(rows, labels)
        # MetaSoul spreads it over the other labels. The fused loss, like torch, spreads it over all.
        self._smoothing = recipe.label_smoothing * labels / max(labels - 1, 1)
        self._guides: dict[int, _Guides] = {}

    def _base_losses(self, scores: Tensor, target: Tensor) -> Tensor:
        """`scores` is [K * N, C], for K dropout samples. Their losses are averaged."""
        samples = len(scores) // len(target)
        losses = weighted_ldam_loss(
            scores,
            target.repeat(samples),
            self.margins,
            scale=self._scale,
            label_smoothing=self._smoothing,
            reduction="none",
        )
        return losses.view(samples, -1).mean(0)

    def _forward(self, model: Classifier, batch: Batch) -> Scores:
        return model(batch.titles, self._live_names, self._recipe.dropout_samples)

    def meta_losses(self, model: Classifier, batch: Batch) -> Tensor:
        return self._base_losses(self._forward(model, batch).scores, batch.target)

    def training_losses(self, model: Classifier, batch: Batch) -> tuple[Tensor, Visit]:
        """[N], or with soft labels [N, 2]: the loss on the given label, and on the model's own."""
        output = self._forward(model, batch)
        scores = output.scores.detach().unflatten(0, (-1, len(batch.target))).mean(0)
        logits = self._scale * scores
        margins = label_margins(logits, batch.target)
        mean_margins, probabilities = self.history.blend(batch.rows, margins, logits.softmax(1))
        features = self.describe(output._replace(scores=scores), batch.target, mean_margins)
        if self.is_reviewed is not None:
            features = features._replace(is_trusted=self.is_reviewed[batch.rows])
        soft_labels, (temperatures, stepped) = None, self._step_temperatures(scores, batch)
        if self._recipe.soft_labels:
            # Both they and their loss discount large categories, or they would drain the small ones.
            soft_labels = F.normalize(probabilities.square() / self.class_counts, p=1)
            features = features._replace(has_soft_label=self.history.visits[batch.rows] > 0)
        self._guides[batch.part] = _Guides(temperatures, soft_labels)
        visit = Visit(batch.rows, margins, self.history.likeliest(probabilities), stepped, features)
        return self._terms(output.scores, batch), visit

    def remember(self, visit: Visit) -> ItemFeatures:
        """Of the whole batch. A row's distance depends on the others of its category, so it is taken anew."""
        rows, features, history = visit.rows, visit.features, self.history
        history.remember(rows, features.target, visit.margins, visit.likeliest)
        if self.log_temperatures is not None and visit.log_temperatures is not None:
            self.log_temperatures[rows] = visit.log_temperatures
        if not self._judges_by_history:
            return features
        return features._replace(distance=history.distances(history.mean_margins(rows), features.target))

    def repeated_losses(self, model: Classifier, batch: Batch) -> Tensor:
        """For a batch that `training_losses` has seen in this step, with the same soft labels."""
        return self._terms(self._forward(model, batch).scores, batch)

    def _terms(self, scores: Tensor, batch: Batch) -> Tensor:
        temperatures, soft_labels = self._guides[batch.part]
        by_sample = scores.unflatten(0, (-1, len(batch.target)))  # [K, N, C]
        tempered = scores if temperatures is None else (by_sample / temperatures).flatten(0, 1)
        losses = self._base_losses(tempered, batch.target)
        if soft_labels is None:
            return losses
        logarithms = (self._scale * by_sample - 0.5 * self.class_counts.log()).log_softmax(2)
        return torch.stack([losses, -(soft_labels * logarithms).sum(2).mean(0)], dim=1)

    def _step_temperatures(self, scores: Tensor, batch: Batch) -> tuple[Tensor, Tensor] | tuple[None, None]:
        """Data parameters (Saxena et al. 2019): each row's temperature [N, 1], and its logarithm after an SGD step."""
        if self.log_temperatures is None:
            return None, None
        logarithms = self.log_temperatures[batch.rows].requires_grad_()
        temperatures = logarithms.exp()[:, None]
        (slopes,) = torch.autograd.grad(
            self._base_losses(scores / temperatures, batch.target).sum(), logarithms
        )
        stepped = logarithms.detach() - _TEMPERATURE_RATE * slopes
        return temperatures.detach(), stepped.clamp(-_LOG_TEMPERATURE_LIMIT, _LOG_TEMPERATURE_LIMIT)

    @property
    def _judges_by_history(self) -> bool:
        return self._recipe.use_history and self._recipe.weighting != "superloss"

    def describe(self, output: Scores, target: Tensor, mean_margins: Tensor) -> ItemFeatures:
        distance = self.history.distances(mean_margins, target) if self._judges_by_history else None
        if self._recipe.weighting == "superloss":
            distance = self._base_losses(output.scores.detach(), target)
        return describe_items(
            output.items[: len(target)], output.categories, target, self.class_counts, distance
        )
