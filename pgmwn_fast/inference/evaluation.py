"""Scores a predictor on labelled rows, and sets two predictors' scores side by side."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pgmwn_fast.data.catalogue import Catalogue
from pgmwn_fast.data.labels import category_indices, category_names
from pgmwn_fast.data.splitting import family_numbers
from pgmwn_fast.inference.levels import Levels
from pgmwn_fast.inference.metrics import Predictions, category_f1, classification_metrics
from pgmwn_fast.inference.new_rows import LongTail, Sample
from pgmwn_fast.inference.predictor import Predictor, Rows
from pgmwn_fast.inference.ranking import relevance_metrics

_COLUMNS = ("rows", "predicted", "precision", "recall", "f1")


class Estimate(NamedTuple):
    """What held-out rows say of new rows from the same source."""

    predictions: Predictions
    """Of a `Sample`: weighted, and followed by the stand-ins."""
    intervals: dict[str, list[float]]


class Evaluation(NamedTuple):
    data: Catalogue
    categories: Sequence[str]
    """The model's, which `predictions` index."""
    metrics: dict[str, Any]
    predictions: Predictions
    """One per row of `data`."""
    estimate: Estimate | None = None
    """For rows that were held out of the training file. The `metrics` are then estimates too."""

    @property
    def expected(self) -> Predictions:
        """Returns the predictions that stand for new rows."""
        return self.estimate.predictions if self.estimate else self.predictions


def evaluate(
    predictor: Predictor,
    data: Catalogue,
    targets: np.ndarray,
    gains: Sequence[float] | None,
    prepared: Rows | None = None,
) -> Evaluation:
    """Predicts and scores at least one row. `prepared` are the same texts, already tokenised or encoded."""
    rows = prepared or data.texts
    if data.queries:
        probabilities = np.concatenate([chunk.numpy() for _, chunk in predictor.probabilities(rows)])
        predictions = Predictions(targets, probabilities.argmax(1), probabilities.max(1))
        metrics = relevance_metrics(data.texts, targets, probabilities, gains)
    else:
        predictions = Predictions(targets, *predictor.answers(rows))
        metrics = _metrics(predictor, data, targets, Sample.of(targets), predictions.categories)
    return Evaluation(data, predictor.card.categories, metrics, predictions)


def evaluate_held_out(
    predictor: Predictor, data: Catalogue, targets: np.ndarray, prepared: Rows, tail: LongTail
) -> Evaluation:
    """Estimates the scores on new titles from at least one held-out row. `tail` is that of the whole file."""
    sample = tail.sample(targets)
    found = sample.predictions(predictor, predictor.encode(prepared))
    metrics = _metrics(predictor, data, targets, sample, found.categories)
    own = Predictions(targets, found.categories[: len(data)], found.confidences[: len(data)])
    estimate = Estimate(
        sample.for_limits(found), tail.intervals(sample, found.categories, family_numbers(data))
    )
    return Evaluation(data, predictor.card.categories, metrics, own, estimate)


def _metrics(
    predictor: Predictor, data: Catalogue, targets: np.ndarray, sample: Sample, chosen: np.ndarray
) -> dict[str, Any]:
    """Scores the whole labels and, if they are paths, each of their `levels`."""
    metrics: dict[str, Any] = classification_metrics(sample.targets, chosen, sample.weights)
    levels = Levels.of(predictor.card.categories, data, targets)
    return metrics | {"levels": levels.metrics(targets, sample, chosen)} if levels.depth > 1 else metrics


def with_intervals(evaluation: Evaluation, tail: LongTail) -> Evaluation:
    """Adds intervals to the scores of held-out pairs. Their few labels have no long tail to correct for."""
    found = evaluation.predictions
    intervals = tail.intervals(Sample.of(found.targets), found.categories, family_numbers(evaluation.data))
    return evaluation._replace(estimate=Estimate(found, intervals))


def side_by_side(first: Evaluation, second: Evaluation) -> dict[str, Any]:
    """Returns both models' metrics, their differences, and McNemar's exact test on the rows that both scored."""
    from scipy.stats import binomtest

    _, first_rows, second_rows = np.intersect1d(
        first.data.row_numbers, second.data.row_numbers, return_indices=True
    )
    ours, theirs = first.predictions.is_right[first_rows], second.predictions.is_right[second_rows]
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
        "p_value": float(binomtest(won, won + lost).pvalue) if won + lost else 1.0,
    }


def _scores(side: Evaluation, names: Sequence[str]) -> list[list[Any]]:
    """Returns the `_COLUMNS` of each of `names`. A share of no rows is None."""
    targets = category_indices(side.data.labels, names)
    chosen = category_indices(side.categories, names)[side.predictions.categories]
    counts = (
        np.bincount(part, minlength=len(names)).tolist()
        for part in (targets, chosen, targets[targets == chosen])
    )
    f1_scores = category_f1(targets, chosen, len(names)).tolist()
    return [
        [
            rows,
            predicted,
            round(right / predicted, 4) if predicted else None,
            round(right / rows, 4) if rows else None,
            round(f1, 4) if rows or predicted else None,
        ]
        for rows, predicted, right, f1 in zip(*counts, f1_scores, strict=True)
    ]


def category_scores(first: Evaluation, second: Evaluation | None) -> tuple[list[str], list[list[Any]]]:
    """Returns a header, and a record for each category of the file or of a model, the one with most rows first."""
    sides = [side for side in (first, second) if side is not None]
    names = category_names(name for side in sides for name in (*side.categories, *side.data.labels))
    header = ["category", *_COLUMNS]
    records: list[list[Any]] = [
        [name, *scores] for name, scores in zip(names, _scores(first, names), strict=True)
    ]
    if second is not None:
        header += [*(f"against_{column}" for column in _COLUMNS[1:]), "f1_difference"]
        for record, scores in zip(records, _scores(second, names), strict=True):
            our_f1, their_f1 = record[-1], scores[-1]
            difference = None if None in (our_f1, their_f1) else round(our_f1 - their_f1, 4)
            record += [*scores[1:], difference]
    return header, sorted(records, key=lambda record: -record[1])
