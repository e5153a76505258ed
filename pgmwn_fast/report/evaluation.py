"""One model's scores on labelled rows, or two models' side by side."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pgmwn_fast.data.catalogue import Catalogue
from pgmwn_fast.data.labels import category_indices, category_names
from pgmwn_fast.data.writing import write_table
from pgmwn_fast.report.metrics import Predictions, category_f1

_COLUMNS = ("rows", "predicted", "precision", "recall", "f1")


class Evaluation(NamedTuple):
    data: Catalogue
    categories: Sequence[str]
    """The model's."""
    metrics: dict[str, Any]
    predictions: Predictions


def side_by_side(first: Evaluation, second: Evaluation) -> dict[str, Any]:
    from scipy.stats import binomtest

    _, *places = np.intersect1d(first.data.row_numbers, second.data.row_numbers, return_indices=True)
    ours, theirs = (
        (side.predictions.targets == side.predictions.categories)[rows]
        for side, rows in zip((first, second), places, strict=True)
    )
    won, lost = int((ours & ~theirs).sum()), int((theirs & ~ours).sum())
    return {
        "model": first.metrics,
        "against": second.metrics,
        "difference": {
            name: value - second.metrics[name]
            for name, value in first.metrics.items()
            if isinstance(value, float) and isinstance(second.metrics[name], float)
        },
        "only_model_right": won,
        "only_against_right": lost,
        "p_value": float(binomtest(won, won + lost).pvalue) if won + lost else 1.0,  # McNemar's exact test
    }


def _scores(side: Evaluation, names: Sequence[str]) -> list[list[Any]]:
    """`_COLUMNS` for each of `names`. A share of no rows is None."""
    targets = category_indices(side.data.labels, names)
    chosen = category_indices(side.categories, names)[side.predictions.categories]
    counts = (
        np.bincount(part, minlength=len(names)).tolist()
        for part in (targets, chosen, targets[targets == chosen])
    )
    return [
        [
            rows,
            predicted,
            round(right / predicted, 4) if predicted else None,
            round(right / rows, 4) if rows else None,
            round(f1, 4) if rows or predicted else None,
        ]
        for rows, predicted, right, f1 in zip(
            *counts, category_f1(targets, chosen, len(names)).tolist(), strict=True
        )
    ]


def write_category_scores(path: Path, first: Evaluation, second: Evaluation | None) -> None:
    """A line for each category of the file or of a model, the one with most rows first."""
    sides = [side for side in (first, second) if side is not None]
    names = category_names(name for side in sides for name in (*side.categories, *side.data.labels))
    header = ["category", *_COLUMNS]
    lines: list[list[Any]] = [
        [name, *scores] for name, scores in zip(names, _scores(first, names), strict=True)
    ]
    if second is not None:
        header += [*(f"against_{column}" for column in _COLUMNS[1:]), "f1_difference"]
        for line, scores in zip(lines, _scores(second, names), strict=True):
            line += [*scores[1:], None if None in (line[-1], scores[-1]) else round(line[-1] - scores[-1], 4)]
    write_table(path, header, sorted(lines, key=lambda line: -line[1]))
