"""Turns the tables that the commands write into DataFrames, with the labels in the user's own type."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pgmwn_fast.estimator.typed_labels import TypedPredictor

_LABEL_COLUMNS = ("category", "suggested_category", "reviewed_category")


class Scores(NamedTuple):
    """What `Categorizer.evaluate` returns."""

    metrics: dict[str, Any]
    """What the `evaluate` command prints."""
    categories: pd.DataFrame
    """Each category's rows, precision, recall and F1."""


def frame_of(header: Sequence[str], records: Iterable[Sequence[Any]], typed: TypedPredictor) -> pd.DataFrame:
    frame, categories = pd.DataFrame(list(records), columns=header), typed.predictor.card.categories
    label_of = dict(zip(categories, typed.labels(np.arange(len(categories))).tolist(), strict=True))
    for name in frame.columns.intersection(_LABEL_COLUMNS):
        # Of objects, so that a reviewer can fill in a number or a text.
        cells = [None if pd.isna(cell) else label_of.get(cell, cell) for cell in frame[name]]
        frame[name] = pd.Series(cells, dtype=object)
    return frame
