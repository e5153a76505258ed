"""Reads the sheets of Excel's older format, xls."""

import io
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import xlrd

from pgmwn_fast.data.io.sheets import Merge, Sheet, as_shown, unmerged
from pgmwn_fast.data.io.source import Source
from pgmwn_fast.data.limits import MAX_WORKBOOK_BYTES
from pgmwn_fast.errors import UserError


def xls_sheets(source: Source) -> list[Sheet]:
    with source.open() as file:
        content = file.read(MAX_WORKBOOK_BYTES + 1)
    if len(content) > MAX_WORKBOOK_BYTES:
        raise UserError(
            f"{source.path} is over the limit of {MAX_WORKBOOK_BYTES:,} bytes: save the sheet as CSV"
        )
    try:
        book = xlrd.open_workbook(
            file_contents=content, formatting_info=True, ragged_rows=True, logfile=io.StringIO()
        )
    except Exception as error:  # xlrd raises all kinds on a damaged file
        raise UserError(
            f"{source.path} is a damaged or password-protected workbook ({error}): save it as xlsx with no password"
        ) from None
    return [
        Sheet(sheet.name, not sheet.visibility, partial(_rows, book, sheet), sheet.ncols)
        for sheet in book.sheets()
    ]


def _rows(book: Any, sheet: Any) -> Iterator[list[Any]]:
    merges = [Merge(left, top, end - 1) for top, end, left, _ in sheet.merged_cells]
    return unmerged(([_value(book, cell) for cell in row] for row in sheet.get_rows()), merges)


def _value(book: Any, cell: Any) -> Any:
    if cell.ctype == xlrd.XL_CELL_BOOLEAN:
        return bool(cell.value)
    if cell.ctype == xlrd.XL_CELL_ERROR:
        return xlrd.error_text_from_code.get(cell.value)
    with suppress(OverflowError, LookupError, ValueError):  # the number stays, if it fits no date or format
        if cell.ctype == xlrd.XL_CELL_DATE:
            return xlrd.xldate_as_datetime(cell.value, book.datemode)
        if cell.ctype == xlrd.XL_CELL_NUMBER and cell.value.is_integer():
            number_format = book.format_map[book.xf_list[cell.xf_index].format_key].format_str
            return as_shown(int(cell.value), number_format or "")
    return cell.value
