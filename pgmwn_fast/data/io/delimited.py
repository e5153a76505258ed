"""Reads CSV and TSV files, also those whose quote marks are text or are escaped by backslashes."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain, islice
from typing import Any

from pgmwn_fast.data.columns import Wanted, plain_name
from pgmwn_fast.data.io.grid import HEADER_WITHIN_ROWS, Header, find_header, pick
from pgmwn_fast.data.io.source import Content, Source
from pgmwn_fast.data.limits import MAX_CELL_CHARACTERS
from pgmwn_fast.errors import UserError

_SEPARATORS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars"}


def read_delimited(source: Source, wanted: Wanted) -> Content:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARACTERS))

    def head_rows(**dialect: Any) -> Any:
        return csv.reader(io.StringIO(source.head, newline=""), **dialect)

    headers = {separator: find_header(head_rows(delimiter=separator), wanted) for separator in _SEPARATORS}
    separator = max(headers, key=lambda candidate: _merit(headers[candidate]))
    header, description = headers[separator], f"separated by {_SEPARATORS[separator]}"
    if len(header.names) == 1:  # a list of titles, whose commas are their own
        separator, description = "\t", "one column"
    dialect: dict[str, Any] = {"delimiter": separator}
    if len(header.names) > 1 and all(name.startswith(" ") for name in header.names[1:]):
        dialect["skipinitialspace"] = True
        header = find_header(head_rows(**dialect), wanted)

    head, header_line = head_rows(**dialect), 0
    for _ in islice(head, header.row + 1):
        header_line = head.line_num
    body = _Body(source, header.names, header_line, dialect, list(islice(head, HEADER_WITHIN_ROWS)))

    def records(columns: Sequence[int]) -> Iterator[list[Any]]:
        return pick(body.rows(), columns, keep_empty=len(header.names) == 1)

    if header.row:
        description += f", header on line {header_line}" if header_line else ", no header"
    return Content(
        header.names, records, f"{source.encoding.removesuffix('-sig')}, {description}", header.row >= 0
    )


def _merit(header: Header) -> tuple[int, bool, int, int]:
    """Ranks the separators by the header that each gives. Where no name is known, the right one gives even rows."""
    is_even = len(header.names) > 1 and header.fit > 0.5
    width = len(header.names) if header.score or is_even else 0
    return header.score, is_even and not header.score, width, -header.row


class _Body:
    """The rows under the header. They are read as standard CSV, and a record that fails so is tried in other ways."""

    def __init__(
        self,
        source: Source,
        header: list[str],
        header_line: int,
        dialect: dict[str, Any],
        sample: list[list[str]],
    ) -> None:
        self._source, self._header, self._header_line, self._sample = source, header, header_line, sample
        self._dialect, self._separator, self._width = dialect, dialect["delimiter"], len(header)

    def rows(self) -> Iterator[list[str]]:
        lines, width = islice(self._source.lines(), self._header_line, None), self._width
        taken: list[str] = []  # the lines of the current record
        returned = [""]  # lines to read again, the next one last, down to this end mark
        number, unescapes = self._header_line + 1, False
        refusal, mended_line = UserError(), -1

        def feed() -> Iterator[str]:
            for line in chain(iter(returned.pop, ""), lines):
                taken.append(line)
                yield _with_doubled_quotes(line) if unescapes else line

        while True:
            try:
                for row in csv.reader(feed(), strict=True, **self._dialect):
                    if len(row) != width or len(taken) > 1 or taken[0][0] == "\ufeff" or width == 1:
                        row = self._checked(row, taken)
                        if number == mended_line + 1 and 0 < len(row) < width:
                            raise refusal  # that line was only the start of a record
                    yield row
                    number, unescapes = number + len(taken), False
                    taken.clear()
                return
            except csv.Error as error:
                if not unescapes and any('\\"' in line for line in taken):
                    unescapes = True
                else:
                    cells = self._mended(taken.pop(0), error)
                    refusal, mended_line = self._refusal(error, number), number
                    if cells is None:
                        raise refusal from None
                    yield cells
                    number, unescapes = number + 1, False
                returned += [""] * (not returned) + taken[::-1]
                taken.clear()

    def _checked(self, row: list[str], lines: list[str]) -> list[str]:
        """Passes an unusual record, or raises `csv.Error`."""
        if len(lines) > 1 and self._are_rows(lines):
            raise csv.Error("a quote mark joins several rows")
        if len(row) > self._width and self._is_shifted(row):
            raise _TooManyCells(f"{len(row)} cells under a header of {self._width}")
        # Files that were joined end to end repeat the byte-order mark with the header.
        if lines[0][0] == "\ufeff" and list(map(plain_name, row)) == list(map(plain_name, self._header)):
            return self._header
        is_blank_line = self._width > 1 and len(row) == 1 and not row[0].strip()
        return [] if is_blank_line else row

    def _are_rows(self, lines: list[str]) -> bool:
        """Tells whether each line of a quoted record is a row, which a quote mark and an inch mark have joined."""
        if any(line.count(self._separator) != self._width - 1 for line in lines if line.strip()):
            return False
        # Text of several lines may have a comma on each by chance, and any line fits a list of titles.
        fits_by_design = self._width > 1 and (self._separator in "\t|" or len(lines) > 2)
        if re.search(r'\d"', lines[-1]):
            return fits_by_design or not self._has_quoted_cells
        return self._width > 1 and self._separator in "\t|" and not self._has_quoted_cells

    @cached_property
    def _has_quoted_cells(self) -> bool:
        separator = re.escape(self._separator)
        quoted = rf'(^|{separator})"[^"\n,{separator}]*[,{separator}][^"\n]*"({separator}|\r?$)|\w""|""\w'
        return bool(re.search(quoted, self._source.head, re.MULTILINE))

    def _is_shifted(self, row: list[str]) -> bool:
        """Tells a separator within a cell from one that only ends the line."""
        if any(cell.strip() for cell in row[self._width :]):
            return True
        return bool(row[self._width - 1].strip()) and self._ends_in_empty_column

    @cached_property
    def _ends_in_empty_column(self) -> bool:
        empty = sum(len(row) == self._width and not row[-1].strip() for row in self._sample)
        return 2 * empty > len(self._sample)

    def _mended(self, line: str, error: csv.Error) -> list[str] | None:
        """Reads a line in which some quote marks are text, or a backslash escapes the separator."""
        line, separator = line.rstrip("\r\n"), re.escape(self._separator)
        with suppress(csv.Error):  # quoted cells, with quote marks inside that were not doubled
            hidden = re.sub(f'(?<=[^{separator}])"(?=[^{separator}])', "\0", line)
            cells = next(csv.reader([hidden], strict=True, **self._dialect))
            if len(cells) == self._width:
                return [cell.replace("\0", '"') for cell in cells]
        cells = re.split(rf"(?<!\\){separator}", line)
        # Programs that write commas also quote, so there an open quote means that the file was cut short.
        if len(cells) != self._width or (self._separator == "," and "end of data" in str(error)):
            return None
        cells = [re.sub('^"([^"]*)"$', r"\1", cell) for cell in cells]
        return [cell.replace("\\" + self._separator, self._separator) for cell in cells]

    def _refusal(self, error: csv.Error, number: int) -> UserError:
        advice = "Look for a cell that opens with a quote mark and does not end with one"
        if isinstance(error, _TooManyCells):
            advice = "Put quote marks around a cell that contains the separator"
        return UserError(f"{self._source.path}, line {number}: {error}. {advice}")


class _TooManyCells(csv.Error):
    pass


def _with_doubled_quotes(line: str) -> str:
    return re.sub(r"\\.", lambda escape: '""' if escape[0] == '\\"' else escape[0], line)
