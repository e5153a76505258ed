"""`label_audit.csv`: every labelled row, most suspect first."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pgmwn_fast.data.catalogue import Catalogue
from pgmwn_fast.data.writing import write_table


class Audit(NamedTuple):
    """One entry per row of the catalogue."""

    weights: np.ndarray
    suspicions: np.ndarray
    suggestions: np.ndarray
    """Category indices."""


def write_audit(path: Path, catalogue: Catalogue, audit: Audit, categories: Sequence[str]) -> None:
    ids = {catalogue.id_column or "id": catalogue.ids} if catalogue.ids else {}
    ids |= {"query": catalogue.queries} if catalogue.queries else {}
    records = (
        [
            catalogue.row_numbers[index],
            *(column[index] for column in ids.values()),
            catalogue.titles[index],
            catalogue.labels[index],
            round(float(audit.weights[index]), 4),
            round(float(audit.suspicions[index]), 6),
            categories[audit.suggestions[index]],
        ]
        for index in np.argsort(-audit.suspicions, kind="stable").tolist()
    )
    write_table(
        path, ["row", *ids, "title", "category", "weight", "suspicion", "suggested_category"], records
    )
