"""Reads the sheets of an OpenDocument spreadsheet.

The format stores runs of equal cells and rows once. Spreadsheet libraries expand them all in memory, or leave out
merged cells, so the XML is read here.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any
from zipfile import ZipFile

from pgmwn_fast.data.io.markup import local_name, release, xml_events
from pgmwn_fast.data.io.sheets import Merge, Sheet, unmerged
from pgmwn_fast.data.io.source import Source
from pgmwn_fast.data.limits import MAX_COLUMNS, MAX_SHEET_ROWS, check_expansion
from pgmwn_fast.errors import UserError

_TABLE, _TEXT, _OFFICE, _STYLE = (
    f"{{urn:oasis:names:tc:opendocument:xmlns:{name}:1.0}}" for name in ("table", "text", "office", "style")
)
_WHITESPACE = {"s": " ", "tab": "\t", "line-break": "\n"}


def ods_sheets(source: Source, archive: ZipFile) -> list[Sheet]:
    sheets: list[Sheet] = []
    hidden_styles = set()
    for event, element in _events(source, archive):
        if element.tag == _STYLE + "table-properties" and element.get(_TABLE + "display") == "false":
            hidden_styles.add(element.getparent().get(_STYLE + "name"))
        elif element.tag == _TABLE + "table" and event == "start":
            is_visible = element.get(_TABLE + "style-name") not in hidden_styles
            rows = partial(_rows, source, archive, len(sheets))
            sheets.append(Sheet(element.get(_TABLE + "name", ""), is_visible, rows))
    return sheets


def _events(source: Source, archive: ZipFile) -> Iterator[tuple[str, Any]]:
    with archive.open("content.xml") as file:
        for event, element in xml_events(file, source.path):
            yield event, element
            if event == "end" and element.tag == _TABLE + "table-row":
                release(element)


def _rows(source: Source, archive: ZipFile, sheet: int) -> Iterator[list[Any]]:
    merges: list[Merge] = []

    def stored_rows() -> Iterator[list[Any]]:
        sheets_passed = number = characters = 0
        packed = source.path.stat().st_size
        for event, element in _events(source, archive):
            sheets_passed += event == "end" and element.tag == _TABLE + "table"
            if sheets_passed > sheet:
                return
            if sheets_passed == sheet and event == "end" and element.tag == _TABLE + "table-row":
                row = _cells(source, element, number, merges)
                repeats = _count(element, _TABLE + "number-rows-repeated", MAX_SHEET_ROWS)
                number += repeats
                characters += repeats * sum(len(str(cell)) + 1 for cell in row)
                check_expansion(source.path, packed, characters)
                yield from (list(row) for _ in range(repeats))

    return unmerged(stored_rows(), merges)


def _cells(source: Source, row: Any, number: int, merges: list[Merge]) -> list[Any]:
    """Returns the cells up to the last value, and adds the blocks that start in this row to `merges`."""
    cells: list[Any] = []
    column = 0
    for cell in row:
        value, repeats = _value(cell), _count(cell, _TABLE + "number-columns-repeated", MAX_COLUMNS)
        if value != "":
            if column + repeats > MAX_COLUMNS:
                raise UserError(f"{source.path} has more columns than the limit of {MAX_COLUMNS:,}")
            cells += [""] * (column - len(cells)) + [value] * repeats
            height = _count(cell, _TABLE + "number-rows-spanned", MAX_SHEET_ROWS)
            if height > 1:
                merges.append(Merge(column, number, number + height - 1))
        column += repeats
    return cells


def _count(element: Any, attribute: str, highest: int) -> int:
    text = element.get(attribute, "1")
    return min(int(text[:10]), highest) if text.isdecimal() else 1


def _value(cell: Any) -> str:
    """Returns a text as it is shown, and a number as it is stored, unless it is shown with leading zeros."""
    shown = "\n".join(map(_text, cell.iterchildren(_TEXT + "p")))
    stored = cell.get(_OFFICE + "value") or cell.get(_OFFICE + "date-value") or shown
    return shown if shown.isdecimal() and shown.lstrip("0") == stored else stored


def _text(element: Any) -> str:
    parts = [element.text or ""]
    for child in element.iterchildren("*"):
        space = _WHITESPACE.get(local_name(child.tag))
        parts += [space * _count(child, _TEXT + "c", 1000) if space else _text(child), child.tail or ""]
    return "".join(parts)
