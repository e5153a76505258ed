"""Finds the header near the top of a CSV file or a worksheet, and evens out the rows under it."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from pgmwn_fast.data.columns import Wanted, count_wanted
from pgmwn_fast.data.io.cells import cell_text

HEADER_WITHIN_ROWS = 50


class Header(NamedTuple):
    row: int
    names: list[str]
    matches: int
    """How many of the wanted columns it names."""

    @property
    def merit(self) -> tuple[int, int, int]:
        """Ranks candidates. Where no name is known, width alone would choose a row of data with a stray separator."""
        width = sum(bool(name.strip()) for name in self.names)
        return self.matches, width if self.matches else min(width, 2), -self.row


def find_header(rows: Iterable[Sequence[Any]], wanted: Wanted) -> Header:
    texts = ([cell_text(cell) for cell in row] for row in islice(rows, HEADER_WITHIN_ROWS))
    candidates = (Header(row, names, count_wanted(names, wanted)) for row, names in enumerate(texts))
    return max(candidates, key=lambda header: header.merit, default=Header(0, [], 0))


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
