"""Applies saved models to a file."""

import logging
from collections.abc import Iterator, Sequence
from itertools import compress
from pathlib import Path
from typing import Any

import torch

from pgmwn_fast.data.choice import describe_choice
from pgmwn_fast.data.columns import ID_NAMES
from pgmwn_fast.data.formats.source import FileOptions
from pgmwn_fast.data.reading import Reading
from pgmwn_fast.data.texts import TextColumns, Texts
from pgmwn_fast.data.tokens import has_text
from pgmwn_fast.data.writing import chunked, write_table
from pgmwn_fast.report.acceptance import CONFIDENCE_DIGITS, is_accepted
from pgmwn_fast.tasks.ensemble import Ensemble

logger = logging.getLogger(__name__)


class Answers:
    """The cells that are added to a row: its best labels, and for a pair, every probability and a score."""

    def __init__(
        self, models: Ensemble, top_k: int, gains: Sequence[float] | None, limit: float | None
    ) -> None:
        """With a `limit`, rows whose confidence is below it need a review."""
        self._limit = limit
        self._models, self._labels, self._gains = models, models.card.categories, gains
        self._top_k, self._is_pair = min(top_k, len(self._labels)), models.card.reading.has_queries
        best = "predicted_label" if self._is_pair else "predicted_category"
        suffixes = ["", *(f"_{rank}" for rank in range(2, self._top_k + 1))]
        self.header = [name + suffix for suffix in suffixes for name in (best, "confidence")]
        self.header += [f"probability_{label}" for label in self._labels if self._is_pair]
        self.header += ["score"] if gains else []
        self.for_no_text: list[Any] = [None] * len(self.header)
        if limit is not None:
            self.header.append("needs_review")
            self.for_no_text.append(True)

    def __call__(self, texts: Texts) -> Iterator[list[Any]]:
        for probabilities in self._models.probabilities(texts):
            shares, indices = probabilities.topk(self._top_k)
            others = probabilities.double() if self._is_pair else probabilities[:, :0]
            if self._gains:
                others = torch.column_stack([others, others @ others.new_tensor(self._gains)])
            reviews: list[list[bool]] = [[]] * len(shares)
            if self._limit is not None:
                reviews = (~is_accepted(shares[:, :1].numpy(), self._limit)).tolist()
            for row_indices, row_shares, row_others, review in zip(
                indices.tolist(), shares.tolist(), others.tolist(), reviews, strict=True
            ):
                cells: list[Any] = []
                for index, share in zip(row_indices, row_shares, strict=True):
                    cells += self._labels[index], round(share, CONFIDENCE_DIGITS)
                yield [*cells, *(round(value, 6) for value in row_others), *review]


def write_predictions(
    answers: Answers, data: Path, out: Path, reading: Reading, options: FileOptions, exact: bool
) -> int:
    """Copies every row with its predictions, a chunk at a time, and returns the number of rows."""
    source = TextColumns.of(data, reading, options, [reading.label_names(), ID_NAMES], every_column=True)
    table, columns, added = source.table, source.columns, answers.header
    describe_choice(table, reading, source.names)
    rows = rows_without_text = 0

    def predicted() -> Iterator[list[Any]]:
        nonlocal rows, rows_without_text
        for records in chunked(table.records(), added_cells=len(added)):
            texts = source.read([[record[column] for column in columns] for record in records])
            is_read = list(map(has_text, texts.titles))
            rows, rows_without_text = rows + len(records), rows_without_text + is_read.count(False)
            cells = answers(texts.select(compress(range(len(records)), is_read)))
            for record, has_answer in zip(records, is_read, strict=True):
                yield [*record[: source.own_columns], *(next(cells) if has_answer else answers.for_no_text)]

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
    """The input's own predictions, from an earlier run, stay under other names."""
    names = list(header)
    for index, name in enumerate(header):
        if name in added:
            while name in added or name in names:
                name = f"input_{name}"
            names[index] = name
    return names
