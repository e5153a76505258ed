"""The four metrics of the paper's Table II, and how many predictions are sure enough to accept unseen."""

from typing import Any, NamedTuple

import numpy as np

PRECISIONS = (0.9, 0.95)
_FEWEST_ACCEPTED = 20  # a precision reached on fewer rows is luck
_CONFIDENCE_DIGITS = 4  # as `predict` writes it


class Predictions(NamedTuple):
    """One entry per labelled row."""

    targets: np.ndarray
    categories: np.ndarray
    confidences: np.ndarray


def category_f1(targets: np.ndarray, predictions: np.ndarray, size: int) -> np.ndarray:
    true, predicted = np.bincount(targets, minlength=size), np.bincount(predictions, minlength=size)
    return 2 * np.bincount(targets[targets == predictions], minlength=size) / np.maximum(true + predicted, 1)


def classification_metrics(targets: np.ndarray, predictions: np.ndarray) -> dict[str, float]:
    """As in scikit-learn: macro accuracy averages the true categories, macro-F1 the true or predicted ones."""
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


def precision_curve(rows: Predictions) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each distinct confidence, highest first: itself, the rows at or above it, and their precision."""
    levels, level_of = np.unique(
        -rows.confidences.astype(float).round(_CONFIDENCE_DIGITS), return_inverse=True
    )
    accepted = np.bincount(level_of).cumsum()
    return -levels, accepted, np.bincount(level_of, rows.targets == rows.categories).cumsum() / accepted


def automatic_acceptance(chosen_on: Predictions, checked_on: Predictions) -> list[dict[str, Any]]:
    """Per wanted precision, the lowest confidence that reaches it, or None, and what that gives on other rows."""
    levels, accepted, precisions = precision_curve(chosen_on)
    confidences = checked_on.confidences.astype(float).round(_CONFIDENCE_DIGITS)
    is_right, results = checked_on.targets == checked_on.categories, []
    for wanted in PRECISIONS:
        reaching = levels[(precisions >= wanted) & (accepted >= _FEWEST_ACCEPTED)]
        is_accepted = confidences >= reaching.min(initial=np.inf)
        results.append(
            {
                "wanted_precision": wanted,
                "min_confidence": float(reaching.min()) if len(reaching) else None,
                "accepted_rows": int(is_accepted.sum()),
                "accepted_share": float(is_accepted.mean()),
                "precision": float(is_right[is_accepted].mean()) if is_accepted.any() else None,
            }
        )
    return results
