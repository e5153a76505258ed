"""`label_audit.csv`: every labelled row, most suspect first."""

import csv
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pgmwn_fast.data.catalogue import Catalogue

_FORMULA_STARTS = ("=", "+", "-", "@")


class Audit(NamedTuple):
    """One entry per row of the catalogue."""

    weights: np.ndarray
    suspicions: np.ndarray
    suggestions: np.ndarray
    """Category indices."""


def _as_text(cell: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{cell}" if cell.lstrip().startswith(_FORMULA_STARTS) else cell


def write_audit(path: Path, catalogue: Catalogue, audit: Audit, categories: Sequence[str]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        id_header = [catalogue.id_column] if catalogue.ids else []
        writer.writerow(["row", *id_header, "title", "category", "weight", "suspicion", "suggested_category"])
        for index in np.argsort(-audit.suspicions, kind="stable").tolist():
            ids = [catalogue.ids[index]] if catalogue.ids else []
            writer.writerow(
                [
                    catalogue.row_numbers[index],
                    *map(_as_text, [*ids, catalogue.titles[index], catalogue.labels[index]]),
                    f"{audit.weights[index]:.4f}",
                    f"{audit.suspicions[index]:.6f}",
                    _as_text(categories[audit.suggestions[index]]),
                ]
            )
