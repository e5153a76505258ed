"""The four metrics of the paper's Table II."""

import numpy as np


def classification_metrics(targets: np.ndarray, predictions: np.ndarray) -> dict[str, float]:
    """As in scikit-learn: macro accuracy averages the true categories, macro-F1 the true or predicted ones."""
    size = max(targets.max(), predictions.max()) + 1
    true, predicted = np.bincount(targets, minlength=size), np.bincount(predictions, minlength=size)
    correct = np.bincount(targets[targets == predictions], minlength=size)
    f1 = 2 * correct / np.maximum(true + predicted, 1)
    return {
        "micro_accuracy": float(correct.sum() / len(targets)),
        "macro_accuracy": float(np.mean(correct[true > 0] / true[true > 0])),
        "weighted_f1": float(f1 @ true / len(targets)),
        "macro_f1": float(f1[true + predicted > 0].mean()),
    }
