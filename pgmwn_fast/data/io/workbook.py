"""Reads Excel's xlsx, a row at a time."""

import io
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any
from zipfile import BadZipFile, ZipFile

import openpyxl
from openpyxl.utils.escape import unescape

from pgmwn_fast.data.columns import Wanted
from pgmwn_fast.data.io.grid import find_header, pick
from pgmwn_fast.data.io.source import Content, Source
from pgmwn_fast.data.limits import MAX_SHEET_ROWS, MAX_WORKBOOK_BYTES, check_expansion
from pgmwn_fast.errors import UserError


def read_workbook(source: Source, wanted: Wanted, every_column: bool) -> Content:
    path, asked = source.path, source.options.sheet
    with _naming_damage(source):
        book = _open_book(source)
        titles = [sheet.title for sheet in book.worksheets]
        stated_widths = {sheet.title: sheet.max_column for sheet in book.worksheets}
        headers = {
            sheet.title: find_header(_rows(sheet), wanted)
            for sheet in book.worksheets
            if (sheet.title.casefold() == asked.casefold() if asked else sheet.sheet_state == "visible")
        }
    headers = {title: header for title, header in headers.items() if header.names}
    if not headers:
        problem = f"has no sheet {asked!r} with rows. Its sheets are {titles}" if asked else "is empty"
        raise UserError(f"{path} {problem}")
    title = max(headers, key=lambda name: headers[name].matches)
    header = headers[title]
    equals = [name for name in headers if headers[name].matches == header.matches]
    if header.matches and len(equals) > 1:
        raise UserError(f"{path} has several sheets that could be meant, {equals}: choose with --sheet")

    def rows() -> Iterator[list[Any]]:
        with _naming_damage(source):
            yield from islice(_rows(book[title]), header.row + 1, MAX_SHEET_ROWS)

    names = header.names
    if every_column and stated_widths[title] != len(names):
        names = names + [""] * (max(map(len, rows()), default=0) - len(names))

    def records(columns: Sequence[int]) -> Iterator[list[Any]]:
        return pick(rows(), columns, keep_empty=True)

    return Content(names, records, f"xlsx, sheet {title!r}, header in row {header.row + 1}")


def _open_book(source: Source) -> Any:
    with source.open() as file:
        packed = io.BytesIO(file.read())
    # The stated sizes can be trusted, since zipfile reads no further.
    parts = ZipFile(packed).infolist()
    check_expansion(source.path, source.path.stat().st_size, sum(part.file_size for part in parts))
    held = [part for part in parts if part.filename.endswith(".xml") and "worksheets/" not in part.filename]
    if sum(part.file_size for part in held) > MAX_WORKBOOK_BYTES:
        raise UserError(
            f"{source.path} has strings over the limit of {MAX_WORKBOOK_BYTES:,} bytes: save the sheet as CSV"
        )
    # openpyxl warns of styles and validation rules that it would drop on saving.
    warnings.filterwarnings("ignore", category=UserWarning, module="openpyxl")
    return openpyxl.load_workbook(packed, read_only=True, data_only=True, keep_links=False)


@contextmanager
def _naming_damage(source: Source) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except (BadZipFile, KeyError, IndexError, OSError, SyntaxError, TypeError, ValueError) as error:
        raise UserError(
            f"{source.path} is not a whole xlsx workbook ({error}). Unpack an archive; save other sheets as xlsx"
        ) from None


def _rows(sheet: Any) -> Iterator[list[Any]]:
    """Yields each row up to its last value."""
    sheet.reset_dimensions()  # some programs state them wrongly, which would cut the table
    for cells in sheet.iter_rows():
        row = [_value(cell) for cell in cells]
        while row and row[-1] in (None, ""):
            row.pop()
        yield row


def _value(cell: Any) -> Any:
    if isinstance(cell.value, str):
        return unescape(cell.value)
    if type(cell.value) is int and re.fullmatch("00+", cell.number_format):  # 7, shown as 007
        return str(cell.value).zfill(len(cell.number_format))
    return cell.value
