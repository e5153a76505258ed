"""Finds the header near the top of a CSV file or a worksheet, and evens out the rows under it."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from pgmwn_fast.data.columns import (
    TEXT_NAMES,
    Wanted,
    asks_by_number,
    count_wanted,
    header_score,
    numbered_names,
)
from pgmwn_fast.data.io.cells import cell_text

HEADER_WITHIN_ROWS = 50


class Header(NamedTuple):
    row: int
    """Counts from 0. It is -1 if the file has no header."""
    names: list[str]
    score: int
    """How well it names the wanted columns."""
    fit: float
    """The share of the next rows that are as long as it is."""


def find_header(rows: Iterable[Sequence[Any]], wanted: Wanted) -> Header:
    """Takes the row that best names the wanted columns or, if none does, the first that is no heading."""
    texts = [[cell_text(cell) for cell in row] for row in islice(rows, HEADER_WITHIN_ROWS)]
    widths = [sum(bool(cell.strip()) for cell in row) for row in texts]
    if not any(widths):
        return Header(0, [], 0, 0.0)
    scores = [header_score(row, wanted) for row in texts]
    # A heading fills a cell or two. The widest row is no measure, since it may have stray separators.
    filled = sorted(filter(None, widths))
    usual = filled[len(filled) // 2]
    best = max(range(len(texts)), key=lambda row: (scores[row], 2 * widths[row] > usual, -row))
    names, below = texts[best], list(filter(None, texts[best + 1 :]))
    fit = sum(len(row) == len(names) for row in below) / max(len(below), 1)
    if asks_by_number(wanted) and not count_wanted(names, [TEXT_NAMES, *wanted]):
        return Header(-1, numbered_names(max(map(len, texts))), 0, fit)
    return Header(best, names, scores[best], fit)


def pick(rows: Iterable[Sequence[Any]], columns: Sequence[int], keep_empty: bool) -> Iterator[list[Any]]:
    """Yields each row's cells in `columns`. An empty row counts only with `keep_empty`, and never at the end."""
    width, empty_rows = max(columns, default=0) + 1, 0
    for row in rows:
        if not row:
            empty_rows += keep_empty
            continue
        while empty_rows:
            empty_rows -= 1
            yield [""] * len(columns)
        if len(row) < width:
            row = [*row, *[""] * (width - len(row))]
        yield [row[column] for column in columns]
