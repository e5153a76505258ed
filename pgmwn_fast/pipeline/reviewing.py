"""Chooses the rows of a run's review queue, and lays out the tables that a reviewer fills in."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from pgmwn_fast.data.catalogue import Catalogue
from pgmwn_fast.data.columns import REVIEWED_NAMES
from pgmwn_fast.data.labels import PLACEHOLDERS
from pgmwn_fast.inference.acceptance import CONFIDENCE_DIGITS
from pgmwn_fast.methods.labels.queue import MOST_CANDIDATES, review_order
from pgmwn_fast.methods.labels.space import WordVectors
from pgmwn_fast.pipeline.result import TrainResult
from pgmwn_fast.pipeline.survey import Candidates

_LENGTH = 1000
_SIMILAR_ROWS = 3


class Table(NamedTuple):
    header: list[str]
    records: Iterator[tuple[Any, ...]]


class ReviewQueue:
    def __init__(self, result: TrainResult) -> None:
        self._result, data = result, result.splits.data
        self._is_reviewed = np.array(data.catalogue.reviewed or np.zeros(len(data)), dtype=bool)

    @cached_property
    def _candidates(self) -> Candidates:
        """Returns a sample of the rows that includes the reviewed ones."""
        if self._result.candidates is not None:
            return self._result.candidates
        # With no embeddings from before training, their words must do.
        data = self._result.splits.data
        shuffled = np.random.default_rng(0).permutation(len(data))
        rows = shuffled[np.argsort(~self._is_reviewed[shuffled], kind="stable")][:MOST_CANDIDATES]
        tokens = data.tokens.select(rows)
        return Candidates(rows, WordVectors(tokens)(tokens), data.targets[rows], np.zeros(len(rows)))

    @cached_property
    def rows(self) -> np.ndarray:
        """The rows to review next, the most useful first."""
        (rows, vectors, labels, doubts), audit = self._candidates, self._result.audit
        suspicions = audit.suspicions[rows] + doubts
        chosen = rows[review_order(vectors, labels, suspicions, self._is_reviewed[rows], _LENGTH)]
        rest = audit.most_suspect_first()
        rest = rest[~self._is_reviewed[rest] & ~np.isin(rest, chosen)]
        return np.concatenate([chosen, rest[: _LENGTH - len(chosen)]])

    def similar_rows(self) -> dict[int, list[int]]:
        """Finds a few rows that resemble each row of the queue, if it is in the sample."""
        rows, vectors, *_ = self._candidates
        places = np.flatnonzero(np.isin(rows, self.rows)).tolist()
        nearest = (vectors[places] @ vectors.T).topk(min(_SIMILAR_ROWS + 1, len(rows))).indices.numpy()
        return {
            int(row): others[others != row][:_SIMILAR_ROWS].tolist()
            for row, others in zip(rows[places], rows[nearest], strict=True)
        }

    def table(self) -> Table:
        """Lays out the queue, and then the earlier reviews, so that one file holds all."""
        header, records = audit_table(self._result, self.rows)
        return Table(header, chain(records, self.earlier_reviews().records))

    def earlier_reviews(self) -> Table:
        header, records = audit_table(self._result, np.flatnonzero(self._is_reviewed))
        unlabelled = self._result.splits.data.catalogue.unlabelled
        if unlabelled and unlabelled.reviewed:  # a review has taken their label away
            order = np.flatnonzero(unlabelled.reviewed)
            blanks: dict[str, Iterable[Any]] = {name: [None] * len(order) for name in header[-5:-1]}
            records = chain(records, _for_review(unlabelled, order, blanks).records)
        return Table(header, records)


def audit_table(result: TrainResult, order: np.ndarray) -> Table:
    """Lays out the labelled rows that `order` lists."""
    data, audit, categories = result.splits.data.catalogue, result.audit, result.predictor.card.categories
    columns: dict[str, Iterable[Any]] = {
        "category": (data.labels[row] for row in order),
        "weight": (round(float(weight), 4) for weight in audit.weights[order]),
        "suspicion": (round(float(suspicion), 6) for suspicion in audit.suspicions[order]),
        "suggested_category": (categories[index] for index in audit.suggestions[order]),
    }
    return _for_review(data, order, columns)


def suggestions_table(result: TrainResult) -> Table:
    """Lays out the rows with no label, most confident first."""
    data, categories = result.splits.data.catalogue, result.predictor.card.categories
    chosen, confidences = result.suggestions
    order = np.argsort(-confidences, kind="stable")
    columns: dict[str, Iterable[Any]] = {
        "suggested_category": (categories[index] for index in chosen[order]),
        "confidence": (round(float(confidence), CONFIDENCE_DIGITS) for confidence in confidences[order]),
    }
    return _for_review(data.unlabelled or data.select([]), order, columns)


def _for_review(data: Catalogue, order: np.ndarray, added: dict[str, Iterable[Any]]) -> Table:
    """Lays out the rows in `order`, with the `added` columns and a last one for the reviewer."""

    def earlier_review(row: int) -> str | None:
        if data.reviewed and data.reviewed[row]:
            return data.labels[row] or PLACEHOLDERS[0]
        return None

    own: dict[str, Any] = {"row": data.row_numbers, data.id_column or "id": data.ids, "query": data.queries}
    own = {name: cells for name, cells in own.items() if cells is not None} | {"title": data.titles}
    sorted_own = [map(cells.__getitem__, order) for cells in own.values()]
    records = zip(*sorted_own, *added.values(), map(earlier_review, order), strict=True)
    return Table([*own, *added, REVIEWED_NAMES[0]], records)
