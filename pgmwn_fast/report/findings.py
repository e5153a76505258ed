"""Turns what a run found into the tables and charts of its report. Their size does not grow with the rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from pgmwn_fast.data.catalogue import Catalogue
from pgmwn_fast.inference.acceptance import precision_curve
from pgmwn_fast.inference.evaluation import Evaluation
from pgmwn_fast.inference.metrics import category_f1
from pgmwn_fast.methods.audit import Audit
from pgmwn_fast.methods.labels.groups import Group, find_groups
from pgmwn_fast.report.charts import Chart
from pgmwn_fast.report.tree import Branch, category_tree

_MOST_SUSPECTS = 5000
_EXAMPLES = 3
_CONFUSED_PAIRS = 10
_EXTREME_WEIGHTS = 10
_CURVE_POINTS = 200
_SIZE_EDGES = [factor * 10**power for power in range(9) for factor in (1, 3)]
_SUSPICION_EDGES = [0, 0.01, 0.1, 0.3, 0.5, 0.7, 0.9, 0.99, 1]


def _short(number: int) -> str:
    if number >= 10**6:
        return f"{number // 10**6}M"
    return f"{number // 1000}k" if number >= 1000 else str(number)


_SIZE_LABELS = [f"{_short(low)}\u2013{_short(high - (high < 1000))}" for low, high in pairwise(_SIZE_EDGES)]
_SUSPICION_LABELS = [f"to {high:g}" for high in _SUSPICION_EDGES[1:]]


def _grouped(
    values: np.ndarray, keys: np.ndarray, edges: Sequence[float], labels: Sequence[str]
) -> dict[str, np.ndarray]:
    """Groups the values by the two edges that their key lies between, and leaves out the empty groups."""
    group_of = np.digitize(keys, edges[1:-1])
    return {labels[group]: values[group_of == group] for group in np.unique(group_of)}


@dataclass(frozen=True)
class Findings:
    data: Catalogue
    targets: np.ndarray
    """The category of each row of `data`."""
    training_rows: np.ndarray
    """All that the saved model has learned from."""
    categories: Sequence[str]
    audit: Audit
    held_out: Evaluation | None
    """The test rows, or else the validation rows."""

    @cached_property
    def sizes(self) -> np.ndarray:
        return np.bincount(self.targets[self.training_rows], minlength=len(self.categories))

    @cached_property
    def suspect_rows(self) -> np.ndarray:
        return self.audit.suspects(self.targets)

    @cached_property
    def label_groups(self) -> list[Group]:
        return find_groups(self.data.titles, self.targets, self.audit)

    @property
    def groups(self) -> list[dict[str, Any]]:
        """Describes the suspects that share their label and their suggestion, the largest group first."""
        return [
            {
                "size": len(group.rows),
                "category": self.categories[group.category],
                "suggestion": self.categories[group.suggestion],
                "word": group.word,
                "examples": [self.data.shown(row) for row in group.rows[:_EXAMPLES].tolist()],
            }
            for group in self.label_groups
        ]

    @cached_property
    def _f1_and_counts(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns each category's F1 on the held-out rows, and how many of them it has."""
        size = len(self.categories)
        if self.held_out is None:
            return np.zeros(size), np.zeros(size, dtype=int)
        targets, predicted, *_ = self.held_out.predictions
        f1 = category_f1(targets, predicted, max(size, targets.max() + 1))
        return f1[:size], np.bincount(targets, minlength=size)[:size]

    def _items(self, rows: np.ndarray) -> list[dict[str, Any]]:
        data, audit = self.data, self.audit
        return [
            {
                "row": data.row_numbers[row],
                "id": data.ids[row] if data.ids else None,
                "title": data.shown(row),
                "category": self.categories[self.targets[row]],
                "suggestion": self.categories[audit.suggestions[row]],
                "suspicion": audit.suspicions[row],
                "weight": audit.weights[row],
            }
            for row in rows.tolist()
        ]

    def suspects(self) -> list[dict[str, Any]]:
        return self._items(self.suspect_rows[:_MOST_SUSPECTS])

    def has_weights(self) -> bool:
        return bool(np.ptp(self.audit.weights[self.training_rows]) > 0)

    def extreme_weights(self) -> dict[str, list[dict[str, Any]]]:
        rows = self.training_rows[np.argsort(self.audit.weights[self.training_rows], kind="stable")]
        count = min(_EXTREME_WEIGHTS, len(rows) // 2)
        return {"Highest": self._items(rows[::-1][:count]), "Lowest": self._items(rows[:count])}

    def category_table(self) -> list[dict[str, Any]]:
        f1, counts = self._f1_and_counts
        suspects = np.bincount(self.targets[self.suspect_rows], minlength=len(self.categories))
        return [
            {
                "name": self.categories[index],
                "size": self.sizes[index],
                "suspects": suspects[index],
                "held_out": counts[index],
                "f1": f1[index] if counts[index] else None,
            }
            for index in np.argsort(-self.sizes, kind="stable").tolist()
        ]

    @cached_property
    def tree(self) -> list[Branch]:
        return (
            [] if self.data.queries else category_tree(self.categories, self.sizes, self.data, self.held_out)
        )

    def confused_pairs(self) -> list[dict[str, Any]]:
        if self.held_out is None:
            return []
        (targets, predicted, *_), size = self.held_out.predictions, len(self.categories)
        wrong = np.flatnonzero((targets != predicted) & (targets < size))
        _, firsts, counts = np.unique(
            targets[wrong] * size + predicted[wrong], return_index=True, return_counts=True
        )
        commonest = np.argsort(-counts, kind="stable")[:_CONFUSED_PAIRS]
        return [
            {
                "category": self.categories[targets[row]],
                "predicted": self.categories[predicted[row]],
                "count": count,
                "of": self._f1_and_counts[1][targets[row]],
                "example": self.held_out.data.shown(row),
            }
            for row, count in zip(wrong[firsts[commonest]].tolist(), counts[commonest], strict=True)
        ]

    def tail_charts(self) -> list[Chart]:
        sizes = np.sort(self.sizes)[::-1]
        ranks = np.linspace(0, len(sizes) - 1, min(len(sizes), _CURVE_POINTS)).round().astype(int)
        labels, series = [f"{rank + 1:,}" for rank in ranks], {"Products": sizes[ranks].tolist()}
        title = "Training products per category (logarithmic)"
        charts = [Chart(title, "Categories, largest first", labels, series, "area", is_logarithmic=True)]
        f1, counts = self._f1_and_counts
        groups = _grouped(f1[counts > 0], self.sizes[counts > 0], _SIZE_EDGES, _SIZE_LABELS)
        if groups:
            means = {"F1": [group.mean() for group in groups.values()]}
            x_title = "Training products in the category"
            charts.append(Chart("F1 by category size", x_title, list(groups), means, "bars", is_share=True))
        return charts

    def precision_chart(self) -> Chart:
        assert self.held_out is not None
        _, accepted, precisions, _ = precision_curve(self.held_out.expected)
        shares = np.arange(1, 21) / 20
        values = precisions[np.searchsorted(accepted, shares * accepted[-1])].tolist()
        return Chart(
            "Accuracy among the accepted products",
            "Share accepted, most confident first",
            [f"{share:.0%}" for share in shares],
            {"Accuracy": values},
            is_share=True,
        )

    def weight_charts(self) -> list[Chart]:
        rows = self.training_rows
        weights, sizes = self.audit.weights[rows], self.sizes[self.targets[rows]]
        by_size = _grouped(weights, sizes, _SIZE_EDGES, _SIZE_LABELS)
        by_distance = _grouped(weights, self.audit.suspicions[rows], _SUSPICION_EDGES, _SUSPICION_LABELS)
        charts = []
        for title, x_title, groups in (
            ("Weight by category frequency", "Training products in the category", by_size),
            (
                "Weight by distance from the label",
                "Suspicion: from a clear fit to a clear misfit",
                by_distance,
            ),
        ):
            low, median, high = np.array(
                [np.quantile(group, [0.1, 0.5, 0.9]) for group in groups.values()]
            ).T.tolist()
            charts.append(Chart(title, x_title, list(groups), {"Median weight": median}, band=(low, high)))
        return charts


def learning_charts(epochs: Sequence[dict[str, Any]]) -> list[Chart]:
    labels = [str(number) for number in range(1, len(epochs) + 1)]
    charts = [Chart("Training loss", "Epoch", labels, {"Loss": [epoch["loss"] for epoch in epochs]})]
    if epochs[0]["valid"] is not None:
        names = {"Accuracy": "micro_accuracy", "Macro-F1": "macro_f1"}
        series = {name: [epoch["valid"][key] for epoch in epochs] for name, key in names.items()}
        charts.append(Chart("Validation scores", "Epoch", labels, series, is_share=True))
    return charts
