"""Computes the four metrics of the PGMWN paper's Table II."""

from typing import NamedTuple

import numpy as np


class Predictions(NamedTuple):
    """One entry per labelled row."""

    targets: np.ndarray
    categories: np.ndarray
    confidences: np.ndarray

    @property
    def is_right(self) -> np.ndarray:
        return self.targets == self.categories


def category_f1(targets: np.ndarray, predictions: np.ndarray, size: int) -> np.ndarray:
    true, predicted = np.bincount(targets, minlength=size), np.bincount(predictions, minlength=size)
    return 2 * np.bincount(targets[targets == predictions], minlength=size) / np.maximum(true + predicted, 1)


def classification_metrics(targets: np.ndarray, predictions: np.ndarray) -> dict[str, float]:
    """Scores predictions as scikit-learn does.

    Macro accuracy averages over the true categories, and macro-F1 over those that are true or predicted.
    """
    size = max(targets.max(), predictions.max()) + 1
    true, predicted = np.bincount(targets, minlength=size), np.bincount(predictions, minlength=size)
    correct = np.bincount(targets[targets == predictions], minlength=size)
    f1 = category_f1(targets, predictions, size)
    return {
        "micro_accuracy": float(correct.sum() / len(targets)),
        "macro_accuracy": float(np.mean(correct[true > 0] / true[true > 0])),
        "weighted_f1": float(f1 @ true / len(targets)),
        "macro_f1": float(f1[true + predicted > 0].mean()),
    }
