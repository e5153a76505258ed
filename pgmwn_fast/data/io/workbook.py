"""Reads the sheets of Excel's xlsx, a row at a time."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import IO, Any
from zipfile import ZipFile

import openpyxl
from openpyxl.utils.cell import range_boundaries
from openpyxl.utils.escape import unescape

from pgmwn_fast.data.io.sheets import Merge, Sheet, as_shown, unmerged
from pgmwn_fast.data.io.source import Source
from pgmwn_fast.data.limits import MAX_WORKBOOK_BYTES
from pgmwn_fast.errors import UserError

_MERGED = re.compile(rb"""mergeCell\s+ref=["']([A-Z]+\d+:[A-Z]+\d+)["']""")
_BLOCK = 1 << 20


def xlsx_sheets(source: Source, packed: IO[bytes]) -> list[Sheet]:
    with _naming_damage(source):
        _check_parts(source, ZipFile(packed))
        # openpyxl warns of styles and validation rules that it would drop on saving.
        warnings.filterwarnings("ignore", category=UserWarning, module="openpyxl")
        book = openpyxl.load_workbook(packed, read_only=True, data_only=True, keep_links=False)
    merges_of = cache(_merges)

    def rows(sheet: Any) -> Iterator[list[Any]]:
        with _naming_damage(source):
            sheet.reset_dimensions()  # some programs state them wrongly, which would cut the table
            values = ([_value(cell) for cell in cells] for cells in sheet.iter_rows())
            yield from unmerged(values, list(merges_of(sheet)))

    return [
        Sheet(sheet.title, sheet.sheet_state == "visible", partial(rows, sheet), sheet.max_column)
        for sheet in book.worksheets
    ]


def _check_parts(source: Source, archive: ZipFile) -> None:
    parts = [part for part in archive.infolist() if part.filename.endswith(".xml")]
    if sum(part.file_size for part in parts if "worksheets/" not in part.filename) > MAX_WORKBOOK_BYTES:
        raise UserError(
            f"{source.path} has strings over the limit of {MAX_WORKBOOK_BYTES:,} bytes: save the sheet as CSV"
        )
    for part in parts:
        with archive.open(part) as file:
            if b"<!DOCTYPE" in file.read(4096):
                raise UserError(
                    f"{source.path} may declare XML entities, which are never expanded: save it anew"
                )


def _merges(sheet: Any) -> list[Merge]:
    """Finds the merged blocks. They are listed after the rows, where openpyxl's streaming mode does not look."""
    ranges, text = set(), b""
    with sheet._get_source() as file:
        for block in iter(partial(file.read, _BLOCK), b""):
            text = text[-100:] + block
            ranges.update(_MERGED.findall(text))
    bounds = (range_boundaries(cells.decode()) for cells in ranges)
    return [Merge(left - 1, top - 1, bottom - 1) for left, top, _, bottom in bounds]


@contextmanager
def _naming_damage(source: Source) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except (KeyError, IndexError, OSError, SyntaxError, TypeError, ValueError) as error:
        raise UserError(
            f"{source.path} is not a whole xlsx workbook ({error}): save it anew as xlsx"
        ) from None


def _value(cell: Any) -> Any:
    if isinstance(cell.value, str):
        return unescape(cell.value)
    return as_shown(cell.value, cell.number_format) if type(cell.value) is int else cell.value
