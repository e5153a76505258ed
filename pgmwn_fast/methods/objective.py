"""Computes the losses of a classifier over labels: categories, or degrees of relevance."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from pgmwn_fast.data.packing import TokenBatch
from pgmwn_fast.meta.features import ItemFeatures, describe_items
from pgmwn_fast.methods.history import RowHistory
from pgmwn_fast.methods.recipes import Recipe
from pgmwn_fast.models.classifier import Classifier
from pgmwn_fast.models.heads import Head, Scores
from pgmwn_fast.ops import ldam_margins, weighted_ldam_loss
from pgmwn_fast.ops._weighting.history import judge_rows, record_visits, soft_label_loss
from pgmwn_fast.ops.dispatch import WEIGHTING, has_triton

_TEMPERATURE_RATE = 0.2
_LOG_TEMPERATURE_LIMIT = math.log(20)


class Batch(NamedTuple):
    titles: TokenBatch
    target: Tensor
    rows: Tensor
    """Each title's index in its data set."""
    part: int = 0
    """Which of this rank's micro-batches it is."""


class RowStatistics(NamedTuple):
    """What a pass found out about each row. Those of all ranks and micro-batches are joined, and then remembered."""

    rows: Tensor
    margins: Tensor
    top: tuple[Tensor, Tensor]
    """The largest probabilities, and their categories."""
    log_temperatures: Tensor | None
    features: ItemFeatures


class _Targets(NamedTuple):
    """What the first pass over a micro-batch fixes for the later ones."""

    temperatures: Tensor | None
    soft_labels: Tensor | None


def _mean_over_copies(values: Tensor, samples: int) -> Tensor:
    """Takes [K * N, ...] to [N, ...], for the K copies of a batch that multi-sample dropout makes."""
    return values if len(values) == samples else values.unflatten(0, (-1, samples)).mean(0)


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
        self._targets: dict[int, _Targets] = {}

    def _base_losses(self, scores: Tensor, target: Tensor) -> Tensor:
        """Returns the losses [N] on the given labels, for `scores` [K * N, C]."""
        copies = len(scores) // len(target)
        losses = weighted_ldam_loss(
            scores,
            target.repeat(copies) if copies > 1 else target,
            self.margins,
            scale=self._scale,
            label_smoothing=self._smoothing,
            reduction="none",
        )
        return _mean_over_copies(losses, len(target))

    def _forward(self, model: Classifier, batch: Batch) -> Scores:
        return model(batch.titles, self._live_names, self._recipe.dropout_samples)

    def meta_losses(self, model: Classifier, batch: Batch) -> Tensor:
        return self._base_losses(self._forward(model, batch).scores, batch.target)

    def training_losses(self, model: Classifier, batch: Batch) -> tuple[Tensor, RowStatistics]:
        """Returns the losses [N] on the given labels. With soft labels, [N, 2] adds those on the model's own."""
        output = self._forward(model, batch)
        scores = _mean_over_copies(output.scores.detach(), len(batch.target))
        fused = has_triton(WEIGHTING, scores)
        judged = judge_rows(
            self.history.tensors, batch.rows, batch.target, scores, self._scale, self.class_counts, fused
        )
        # A distance by the history is known only once the whole batch is remembered, so the margins hold its place.
        features = self._describe(output._replace(scores=scores), batch.target, judged.margins)
        if self.is_reviewed is not None:
            features = features._replace(is_trusted=self.is_reviewed[batch.rows])
        if self._recipe.soft_labels:
            features = features._replace(has_soft_label=judged.was_visited)
        temperatures, log_temperatures = self._step_temperatures(scores, batch)
        self._targets[batch.part] = _Targets(
            temperatures, judged.soft_labels if self._recipe.soft_labels else None
        )
        top = judged.top_probabilities, judged.top_categories
        return self._terms(output.scores, batch), RowStatistics(
            batch.rows, judged.margins, top, log_temperatures, features
        )

    def remember(self, found: RowStatistics) -> ItemFeatures:
        """Adds the whole batch to the history, and returns what the weight net reads."""
        features, fused = found.features, has_triton(WEIGHTING, found.margins)
        distances = record_visits(
            self.history.tensors, found.rows, features.target, found.margins, found.top, fused
        )
        if self.log_temperatures is not None and found.log_temperatures is not None:
            self.log_temperatures[found.rows] = found.log_temperatures
        return features._replace(distance=distances) if self._judges_by_history else features

    def repeated_losses(self, model: Classifier, batch: Batch) -> Tensor:
        """Returns the losses of a batch that `training_losses` has seen in this step, with the same soft labels."""
        return self._terms(self._forward(model, batch).scores, batch)

    def _terms(self, scores: Tensor, batch: Batch) -> Tensor:
        temperatures, soft_labels = self._targets[batch.part]
        samples, tempered = len(batch.target), scores
        if temperatures is not None:
            tempered = (scores.unflatten(0, (-1, samples)) / temperatures).flatten(0, 1)
        losses = self._base_losses(tempered, batch.target)
        if soft_labels is None:
            return losses
        soft_losses = soft_label_loss(
            scores, self._scale, soft_labels, self.class_counts, has_triton(WEIGHTING, scores)
        )
        return torch.stack([losses, _mean_over_copies(soft_losses, samples)], dim=1)

    def _step_temperatures(self, scores: Tensor, batch: Batch) -> tuple[Tensor, Tensor] | tuple[None, None]:
        """Returns each row's temperature [N, 1], and its logarithm after an SGD step (Saxena et al. 2019)."""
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
        """Returns what the weight net reads of rows that are not being trained on."""
        return self._describe(output, target, self.history.distances(mean_margins, target))

    def _describe(self, output: Scores, target: Tensor, by_history: Tensor) -> ItemFeatures:
        distance = by_history if self._judges_by_history else None
        if self._recipe.weighting == "superloss":
            distance = self._base_losses(output.scores.detach(), target)
        return describe_items(
            output.items[: len(target)], output.categories, target, self.class_counts, distance
        )
