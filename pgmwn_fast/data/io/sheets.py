"""Chooses a workbook's sheet and reads it as a table, whatever the workbook's format."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from pgmwn_fast.data.columns import Wanted
from pgmwn_fast.data.io.grid import find_header, pick
from pgmwn_fast.data.io.source import Content, Source
from pgmwn_fast.data.limits import MAX_SHEET_ROWS
from pgmwn_fast.errors import UserError


class Sheet(NamedTuple):
    title: str
    is_visible: bool
    rows: Callable[[], Iterator[list[Any]]]
    stated_width: int | None = None


class Merge(NamedTuple):
    """A block of merged cells, by its first column and its rows, all counted from 0."""

    column: int
    first_row: int
    last_row: int


def read_sheets(
    source: Source, kind: str, sheets: Sequence[Sheet], wanted: Wanted, every_column: bool
) -> Content:
    path, asked = source.path, source.options.sheet
    candidates = {
        sheet.title: sheet
        for sheet in sheets
        if (sheet.title.casefold() == asked.casefold() if asked else sheet.is_visible)
    }
    headers = {title: find_header(_trimmed_rows(sheet), wanted) for title, sheet in candidates.items()}
    headers = {title: header for title, header in headers.items() if header.names}
    if not headers:
        titles = [sheet.title for sheet in sheets]
        problem = f"has no sheet {asked!r} with rows. Its sheets are {titles}" if asked else "is empty"
        raise UserError(f"{path} {problem}")
    title = max(headers, key=lambda name: headers[name].score)
    header = headers[title]
    equals = [name for name in headers if headers[name].score == header.score]
    if header.score and len(equals) > 1:
        raise UserError(f"{path} has several sheets that could be meant, {equals}: choose with --sheet")

    def rows() -> Iterator[list[Any]]:
        return islice(_trimmed_rows(candidates[title]), header.row + 1, None)

    names = header.names
    if every_column and candidates[title].stated_width != len(names):
        names = names + [""] * (max(map(len, rows()), default=0) - len(names))

    def records(columns: Sequence[int]) -> Iterator[list[Any]]:
        return pick(rows(), columns, keep_empty=True)

    place = f"header in row {header.row + 1}" if header.row >= 0 else "no header"
    others = f" of {len(headers)}" if len(headers) > 1 else ""
    return Content(names, records, f"{kind}, sheet {title!r}{others}, {place}", header.row >= 0)


def _trimmed_rows(sheet: Sheet) -> Iterator[list[Any]]:
    for row in islice(sheet.rows(), MAX_SHEET_ROWS):
        while row and row[-1] in (None, ""):
            row.pop()
        yield row


def unmerged(rows: Iterable[list[Any]], merges: list[Merge]) -> Iterator[list[Any]]:
    """Gives each row of a merged block the block's value, in its first column.

    A reader may append to `merges` until it has yielded the block's first row.
    """
    starting: dict[int, list[Merge]] = defaultdict(list)
    carried: dict[int, tuple[int, Any]] = {}  # by column: the last row and the value
    for number, row in enumerate(rows):
        while merges:
            merge = merges.pop()
            starting[merge.first_row].append(merge)
        carried = {column: block for column, block in carried.items() if block[0] >= number}
        for column, (_, value) in carried.items() if row else ():
            row += [None] * (column + 1 - len(row))
            row[column] = value
        for merge in starting.pop(number, ()):
            if merge.column < len(row):
                carried[merge.column] = merge.last_row, row[merge.column]
        yield row


def as_shown(number: int, number_format: str) -> int | str:
    """Returns 7 as "007" if the sheet shows it so."""
    return str(number).zfill(len(number_format)) if re.fullmatch("00+", number_format) else number
