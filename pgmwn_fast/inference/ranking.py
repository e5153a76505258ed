"""Scores query-product relevance."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pgmwn_fast.data.texts import Texts
from pgmwn_fast.inference.metrics import classification_metrics


def _codes(values: Sequence[object]) -> tuple[list[Any], np.ndarray]:
    code_of: dict[object, int] = {}
    codes = np.array([code_of.setdefault(value, len(code_of)) for value in values])
    return list(code_of), codes


def mean_ndcg(queries: np.ndarray, gains: np.ndarray, scores: np.ndarray) -> tuple[float | None, int]:
    """Returns the mean nDCG of the queries whose products differ in gain, and their number.

    As in scikit-learn, products with equal scores share their places.
    """

    def discounted_gains(order_by: np.ndarray) -> np.ndarray:
        order = np.lexsort((-order_by, queries))
        query, value = queries[order], order_by[order]
        tie = np.cumsum(np.r_[False, (query[1:] != query[:-1]) | (value[1:] != value[:-1])])
        place = np.arange(len(order)) - np.searchsorted(query, query)
        shared = (np.bincount(tie, gains[order]) / np.bincount(tie))[tie]
        return np.bincount(query, shared / np.log2(place + 2))

    one_gain = np.empty(queries.max() + 1)
    one_gain[queries] = gains
    can_rank = np.bincount(queries, gains != one_gain[queries]) > 0
    if not can_rank.any():
        return None, 0
    ratios = discounted_gains(scores)[can_rank] / discounted_gains(gains)[can_rank]
    return float(ratios.mean()), len(ratios)


def _f1(targets: np.ndarray, predictions: np.ndarray) -> dict[str, float]:
    metrics = classification_metrics(targets, predictions)
    return {"micro_f1": metrics["micro_accuracy"], "macro_f1": metrics["macro_f1"]}


def _beside_commonest(targets: np.ndarray, predictions: np.ndarray) -> dict[str, Any]:
    commonest = np.full_like(targets, np.bincount(targets).argmax())
    return {**_f1(targets, predictions), "rows": len(targets), "commonest_label": _f1(targets, commonest)}


def relevance_metrics(
    texts: Texts, targets: np.ndarray, probabilities: np.ndarray, gains: Sequence[float] | None
) -> dict[str, Any]:
    """Scores `probabilities` [n, labels]. A label that the model lacks is an error, and has the gain 0."""
    assert texts.queries is not None
    predictions, ndcg, ranked = probabilities.argmax(1), None, 0
    if gains is not None:
        _, queries = _codes(list(zip(texts.queries, texts.locales or texts.queries, strict=True)))
        true_gains = np.r_[gains, 0.0][targets.clip(max=len(gains))]
        ndcg, ranked = mean_ndcg(queries, true_gains - min(0, *gains), probabilities @ np.array(gains))
    locales, codes = _codes(texts.locales or [])
    return {
        **classification_metrics(targets, predictions),
        **_beside_commonest(targets, predictions),
        "ndcg": ndcg,
        "ranked_queries": ranked,
        "locales": {
            locale: _beside_commonest(targets[codes == code], predictions[codes == code])
            for code, locale in enumerate(locales)
        },
    }
