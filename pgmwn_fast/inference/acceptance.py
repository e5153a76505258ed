"""Decides which predictions are sure enough to accept with no review."""

import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from pgmwn_fast.errors import UserError
from pgmwn_fast.inference.metrics import Predictions, wilson_interval

PRECISIONS = (0.9, 0.95)
CONFIDENCE_DIGITS = 4
"""As `predict` writes it."""
# Where a model reaches the precision on all its own rows, text from another department must still be flagged.
_LARGEST_SHARE = 0.98

Limits = Mapping[str, float]
"""From a precision, to three decimals, to the lowest confidence that reaches it."""

logger = logging.getLogger(__name__)


def _as_written(confidences: np.ndarray) -> np.ndarray:
    return confidences.astype(float).round(CONFIDENCE_DIGITS)


class PrecisionCurve(NamedTuple):
    """One entry per distinct confidence, highest first, on the rows at or above it."""

    levels: np.ndarray
    accepted: np.ndarray
    precisions: np.ndarray
    effective_rows: np.ndarray
    """The number of equally weighted rows that would give as sure a precision."""


def precision_curve(rows: Predictions) -> PrecisionCurve:
    levels, level_of = np.unique(-_as_written(rows.confidences), return_inverse=True)
    accepted, right, squares = (
        np.bincount(level_of, rows.counts * factor).cumsum() for factor in (1, rows.is_right, rows.counts)
    )
    return PrecisionCurve(-levels, accepted, right / accepted, accepted**2 / squares)


def confidence_limits(rows: Predictions) -> Limits:
    """Finds the lowest confidence that reaches each precision.

    A precision counts one standard error lower (Wilson's bound), or half of all limits would fall short.
    """
    levels, accepted, found, effective_rows = precision_curve(rows)
    assured, _ = wilson_interval(found, effective_rows, errors=1)
    count = np.searchsorted(accepted, _LARGEST_SHARE * accepted[-1]) + 1
    limits, best = {}, -1
    for level, thousandths in zip(
        levels[:count][::-1], (1000 * assured[:count][::-1]).astype(int), strict=True
    ):
        if thousandths > best:
            limits[f"{thousandths / 1000:.3f}"], best = float(level), thousandths
    return limits


def min_confidence(limits: Limits, precision: float) -> float:
    """Looks up the limit for `precision`. It is infinite if no confidence reaches that."""
    return min((level for reached, level in limits.items() if float(reached) >= precision), default=np.inf)


def review_limit(limits: Limits, precision: float) -> float:
    """Looks up the limit for a precision that the user asked for, and says so if there is none."""
    if not 0 < precision < 1:
        raise UserError(f"the precision must be above 0 and below 1, such as 0.9, and is {precision:g}")
    if not limits:
        raise UserError(
            "the model has no confidence limits, which come from validation rows: "
            "train it again, or give the command labelled rows as --valid"
        )
    limit = min_confidence(limits, precision)
    if limit == np.inf:
        logger.warning(
            "The validation rows assure a precision of %s at most, so every row needs a review.", max(limits)
        )
    return limit


def is_accepted(confidences: np.ndarray, limit: float | np.ndarray) -> np.ndarray:
    return _as_written(confidences) >= limit


def acceptance(limit: float, precision: float, rows: Predictions) -> dict[str, Any]:
    """Measures what the `limit` for `precision` gives on `rows`."""
    accepted = is_accepted(rows.confidences, limit)
    found = np.average(rows.is_right[accepted], weights=rows.counts[accepted]) if accepted.any() else None
    return {
        "wanted_precision": precision,
        "min_confidence": None if limit == np.inf else limit,
        "accepted_rows": int(accepted.sum()),
        "accepted_share": float(np.average(accepted, weights=rows.counts)),
        "precision": None if found is None else float(found),
    }
