"""Copies a file with a predictor's answers added to each row, or returns those columns."""

import logging
from collections.abc import Iterator, Sequence
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pgmwn_fast.data.columns import ID_NAMES
from pgmwn_fast.data.io.source import FileOptions
from pgmwn_fast.data.io.writing import chunked, write_table
from pgmwn_fast.data.messages import describe_choice
from pgmwn_fast.data.reading import Reading
from pgmwn_fast.data.texts import TextColumns, Texts
from pgmwn_fast.data.tokens import has_text
from pgmwn_fast.inference.acceptance import CONFIDENCE_DIGITS, is_accepted
from pgmwn_fast.inference.predictor import Predictor

logger = logging.getLogger(__name__)


class AnswerColumns:
    """Makes the cells that a row gets: its best labels, and for a pair, every probability and a score."""

    def __init__(
        self,
        predictor: Predictor,
        top_k: int,
        gains: Sequence[float] | None,
        limit: float | None,
        parent_limit: float | None = None,
    ) -> None:
        """Lays out the columns. With a `limit`, rows whose confidence is below it need a review.

        With a `parent_limit` too, such a row gets the deepest parent whose probability reaches that.
        """
        self._predictor, self._gains, self._limit = predictor, gains, limit
        self._labels, self._is_pair = predictor.card.categories, predictor.card.reading.has_queries
        self._top_k = min(top_k, len(self._labels))
        best = "predicted_label" if self._is_pair else "predicted_category"
        suffixes = ["", *(f"_{rank}" for rank in range(2, self._top_k + 1))]
        self.header = [name + suffix for suffix in suffixes for name in (best, "confidence")]
        if self._is_pair:
            self.header += [f"probability_{label}" for label in self._labels]
        if gains:
            self.header.append("score")
        self.for_no_text: list[Any] = [None] * len(self.header)
        if limit is not None:
            self.header.append("needs_review")
            self.for_no_text.append(True)
        self._back_off = None
        if parent_limit is not None:
            self._back_off = predictor.tree, parent_limit
            self.header.append("accepted_category")
            self.for_no_text.append(None)

    def columns(self, probabilities: Tensor, labels: np.ndarray) -> list[np.ndarray]:
        """Returns the columns of `header` for one chunk. `labels` has an object for each category."""
        confidences, indices = (part.numpy() for part in probabilities.topk(self._top_k))
        columns = []
        for rank in range(self._top_k):
            categories = indices[:, rank]
            columns.append(labels[categories])
            columns.append(confidences[:, rank])
        if self._is_pair:
            columns += list(probabilities.numpy().T)
        if self._gains:
            columns.append(probabilities.numpy() @ np.array(self._gains))
        if self._limit is not None:
            columns.append(~is_accepted(confidences[:, 0], self._limit))
        if self._back_off is not None:
            tree, parent_limit = self._back_off
            parents = np.array(tree.accepted(probabilities, parent_limit), dtype=object)
            columns.append(np.where(columns[-1], parents, columns[0]))
        return columns

    def cells(self, texts: Texts) -> Iterator[tuple[Any, ...]]:
        """Yields the cells of one row after another, rounded as they are written."""
        labels = np.array(self._labels, dtype=object)
        for _, probabilities in self._predictor.probabilities(texts):
            columns = zip(self.header, self.columns(probabilities, labels), strict=True)
            yield from zip(*(_as_written(name, column) for name, column in columns), strict=True)

    def arrays(self, texts: Texts, labels: np.ndarray) -> dict[str, np.ndarray]:
        """Returns the whole columns by name. A row with no text has None or NaN, and needs a review."""
        chunks = [self.columns(chunk, labels) for _, chunk in self._predictor.probabilities(texts)]
        chunks = chunks or [self.columns(torch.zeros(0, len(labels)), labels)]
        columns = [np.concatenate(parts) for parts in zip(*chunks, strict=True)]
        is_empty = ~np.fromiter(map(has_text, texts.titles), dtype=bool)
        for column, filler in zip(columns, self.for_no_text, strict=True):
            column[is_empty] = filler  # None is NaN among floats
        return dict(zip(self.header, columns, strict=True))


def _as_written(name: str, column: np.ndarray) -> list[Any]:
    if column.dtype.kind != "f":
        return column.tolist()
    digits = CONFIDENCE_DIGITS if name.startswith("confidence") else 6
    return [round(value, digits) for value in column.tolist()]


def write_predictions(
    answers: AnswerColumns, data: Path, out: Path, reading: Reading, options: FileOptions, exact: bool
) -> int:
    """Copies every row with its predictions, a chunk at a time, and returns the number of rows."""
    source = TextColumns.of(data, reading, options, [*reading.label_names(), ID_NAMES], every_column=True)
    table, columns, added = source.table, source.columns, answers.header
    describe_choice(table, reading, source.names)
    rows = rows_without_text = 0

    def predicted() -> Iterator[list[Any]]:
        nonlocal rows, rows_without_text
        for records in chunked(table.records(), added_cells=len(added)):
            texts = source.read([[record[column] for column in columns] for record in records])
            is_read = list(map(has_text, texts.titles))
            rows += len(records)
            rows_without_text += is_read.count(False)
            cells = answers.cells(texts.select(compress(range(len(records)), is_read)))
            for record, has_answer in zip(records, is_read, strict=True):
                answer = next(cells) if has_answer else answers.for_no_text
                yield [*record[: source.own_columns], *answer]

    header = _renamed(table.header[: source.own_columns], added)
    changed = write_table(out, [*header, *added], predicted(), exact)
    if rows_without_text:
        logger.info("%d rows have no text, and get no prediction.", rows_without_text)
    if changed:
        logger.info(
            "%d cells that a spreadsheet would run as formulas got a leading apostrophe. "
            "To leave them as they are, add --exact or write .xlsx or .jsonl.",
            changed,
        )
    return rows


def _renamed(header: list[str], added: list[str]) -> list[str]:
    """Renames the input's columns that clash with the `added` ones, such as an earlier run's predictions."""
    taken, new_name = {*header, *added}, {}
    for name in added:
        new_name[name] = name
        while new_name[name] in taken:
            new_name[name] = f"input_{new_name[name]}"
    return [new_name.get(name, name) for name in header]
