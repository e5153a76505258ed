"""The files for a reviewer: every labelled row, most suspect first, and suggestions for the others."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pgmwn_fast.data.catalogue import Catalogue
from pgmwn_fast.data.columns import REVIEWED_NAMES
from pgmwn_fast.data.labels import PLACEHOLDERS
from pgmwn_fast.data.writing import write_table
from pgmwn_fast.report.acceptance import CONFIDENCE_DIGITS
from pgmwn_fast.report.metrics import Predictions


class Audit(NamedTuple):
    """One entry per row of the catalogue."""

    weights: np.ndarray
    suspicions: np.ndarray
    suggestions: np.ndarray
    """Category indices."""


def write_audit(path: Path, catalogue: Catalogue, audit: Audit, categories: Sequence[str]) -> None:
    order = np.argsort(-audit.suspicions, kind="stable")
    columns: dict[str, Iterable[Any]] = {
        "category": (catalogue.labels[row] for row in order),
        "weight": (round(float(weight), 4) for weight in audit.weights[order]),
        "suspicion": (round(float(suspicion), 6) for suspicion in audit.suspicions[order]),
        "suggested_category": (categories[index] for index in audit.suggestions[order]),
    }
    _write_for_review(path, catalogue, order, columns)


def write_suggestions(
    path: Path, unlabelled: Catalogue, suggestions: Predictions, categories: Sequence[str]
) -> None:
    """Most confident first."""
    order = np.argsort(-suggestions.confidences, kind="stable")
    columns: dict[str, Iterable[Any]] = {
        "suggested_category": (categories[index] for index in suggestions.categories[order]),
        "confidence": (round(float(share), CONFIDENCE_DIGITS) for share in suggestions.confidences[order]),
    }
    _write_for_review(path, unlabelled, order, columns)


def _write_for_review(
    path: Path, rows: Catalogue, order: np.ndarray, columns: dict[str, Iterable[Any]]
) -> None:
    """Earlier reviews are filled in, so that the newest files hold them all."""
    own: dict[str, Any] = {"row": rows.row_numbers, rows.id_column or "id": rows.ids, "query": rows.queries}
    own = {name: cells for name, cells in own.items() if cells is not None} | {"title": rows.titles}
    reviews = (
        rows.labels[row] or PLACEHOLDERS[0] if rows.reviewed and rows.reviewed[row] else None for row in order
    )
    records = zip(
        *(map(cells.__getitem__, order) for cells in own.values()), *columns.values(), reviews, strict=True
    )
    write_table(path, [*own, *columns, REVIEWED_NAMES[0]], records)
