"""Reads CSV and TSV files."""

import csv
import io
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from pgmwn_fast.data.columns import Wanted
from pgmwn_fast.data.io.grid import Header, find_header, pick
from pgmwn_fast.data.io.source import Content, Source
from pgmwn_fast.data.limits import MAX_CELL_CHARACTERS
from pgmwn_fast.errors import UserError

_SEPARATORS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars"}


def read_delimited(source: Source, wanted: Wanted) -> Content:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARACTERS))

    def head_rows(**dialect: Any) -> Any:
        return csv.reader(io.StringIO(source.head, newline=""), **dialect)

    headers = {separator: find_header(head_rows(delimiter=separator), wanted) for separator in _SEPARATORS}
    separator = max(headers, key=lambda candidate: headers[candidate].merit)
    header, description = headers[separator], f"separated by {_SEPARATORS[separator]}"
    if len(header.names) == 1:  # a list of titles, whose commas are their own
        separator, description = "\t", "one column"
    dialect: dict[str, Any] = {"delimiter": separator, "strict": True}
    if len(header.names) > 1 and all(name.startswith(" ") for name in header.names[1:]):
        dialect["skipinitialspace"] = True
        header = find_header(head_rows(**dialect | {"strict": False}), wanted)

    above = head_rows(delimiter=separator)
    for _ in islice(above, header.row + 1):
        header_line = above.line_num
    if separator == "\t" and _has_literal_quotes(source, header_line, header):
        dialect["quoting"] = csv.QUOTE_NONE

    def records(columns: Sequence[int]) -> Iterator[list[Any]]:
        width = len(header.names)
        return pick(_rows(source, header_line, width, dialect), columns, keep_empty=width == 1)

    if header.row:
        description += f", header on line {header_line}"
    return Content(header.names, records, f"{source.encoding.removesuffix('-sig')}, {description}")


def _has_literal_quotes(source: Source, header_line: int, header: Header) -> bool:
    """Tells whether a tab-separated file is unquoted, as databases and marketplaces write it.

    A title in such a file may start with a quote mark.
    """
    try:
        for _ in csv.reader(islice(source.lines(), header_line, None), delimiter="\t", strict=True):
            pass
    except csv.Error:
        lines = islice(source.lines(), header_line, None)
        return all(line.count("\t") == len(header.names) - 1 for line in lines if line.strip())
    return False


def _rows(source: Source, header_line: int, width: int, dialect: dict[str, Any]) -> Iterator[list[str]]:
    reader = csv.reader(islice(source.lines(), header_line, None), **dialect)
    lines_read = 0
    try:
        for row in reader:
            if len(row) > width and any(cell.strip() for cell in row[width:]):
                raise UserError(
                    f"{source.path}, line {header_line + lines_read + 1}: {len(row)} cells under a header of "
                    f"{width}. Put quote marks around a cell that contains the separator"
                )
            is_blank_line = width > 1 and len(row) == 1 and not row[0].strip()
            yield [] if is_blank_line else row
            lines_read = reader.line_num
    except csv.Error as error:
        raise UserError(
            f"{source.path}, line {header_line + lines_read + 1}: {error}. "
            "Look for a cell that opens with a quote mark and does not end with one"
        ) from None
