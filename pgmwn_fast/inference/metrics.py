"""Computes the four metrics of the PGMWN paper's Table II."""

from typing import NamedTuple

import numpy as np


class Predictions(NamedTuple):
    """One entry per labelled row."""

    targets: np.ndarray
    categories: np.ndarray
    confidences: np.ndarray
    weights: np.ndarray | None = None
    """How many rows each stands for, if not one."""

    @property
    def is_right(self) -> np.ndarray:
        return self.targets == self.categories

    @property
    def counts(self) -> np.ndarray:
        return np.ones(len(self.targets)) if self.weights is None else self.weights


def category_f1(
    targets: np.ndarray, predictions: np.ndarray, size: int, weights: np.ndarray | None = None
) -> np.ndarray:
    true, predicted = np.bincount(targets, weights, size), np.bincount(predictions, weights, size)
    correct = np.bincount(targets, (targets == predictions) * (1 if weights is None else weights), size)
    return 2 * correct / np.where(true + predicted > 0, true + predicted, 1)


def classification_metrics(
    targets: np.ndarray, predictions: np.ndarray, weights: np.ndarray | None = None
) -> dict[str, float]:
    """Scores predictions. With no `weights`, it does so as scikit-learn does.

    Macro accuracy averages over the true categories, and macro-F1 over those that are true or predicted. A rare
    category's row that stands for two rows stands for two such categories, so a category has its rows' mean weight.
    """
    weights = np.ones(len(targets)) if weights is None else weights
    size = max(targets.max(), predictions.max()) + 1
    rows, predicted_rows = np.bincount(targets, minlength=size), np.bincount(predictions, minlength=size)
    true, predicted = np.bincount(targets, weights, size), np.bincount(predictions, weights, size)
    correct = np.bincount(targets, weights * (targets == predictions), size)
    f1, is_true = category_f1(targets, predictions, size, weights), rows > 0
    mean_weights = np.where(is_true, true / rows.clip(min=1), predicted / predicted_rows.clip(min=1))
    return {
        "micro_accuracy": float(correct.sum() / true.sum()),
        "macro_accuracy": float(np.average(correct[is_true] / true[is_true], weights=mean_weights[is_true])),
        "weighted_f1": float(np.average(f1, weights=true)),
        "macro_f1": float(np.average(f1, weights=mean_weights)),
    }


def wilson_interval(
    share: np.ndarray | float, rows: np.ndarray | float, errors: float
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the bounds that lie so many standard `errors` from a `share` that was found in `rows` rows."""
    centre = np.asarray(rows * share + errors**2 / 2)
    spread = errors * np.sqrt(rows * share * (1 - share) + errors**2 / 4)
    return (centre - spread) / (rows + errors**2), (centre + spread) / (rows + errors**2)
