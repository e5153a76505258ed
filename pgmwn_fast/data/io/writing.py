"""Writes a stream of records in the format that the file's name asks for."""

import csv
import gzip
import io
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime
from decimal import Decimal
from itertools import chain
from pathlib import Path
from typing import IO, Any

from pgmwn_fast.data.io.cells import cell_text, guarded, json_text
from pgmwn_fast.data.limits import MAX_COLUMNS, MAX_SHEET_ROWS
from pgmwn_fast.errors import UserError

Records = Iterable[Sequence[Any]]

_XLSX_CHARACTERS, _XLSX_DIGITS = 32_767, 15
# XML cannot hold control characters. Excel spells them _x0007_, so text that looks like that is spelt too.
_XLSX_ESCAPED = re.compile("[\0-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
_CHUNK_ROWS, _CHUNK_CHARACTERS = 4096, 16_000_000


def chunked(records: Records, added_cells: int = 0) -> Iterator[list[Sequence[Any]]]:
    """Groups records into lists, bounded in rows and in characters. The caller will give each `added_cells` more."""
    chunk, size = [], 0
    for record in records:
        chunk.append(record)
        size += sum(map(len, map(str, record))) + 8 * (len(record) + added_cells)
        if len(chunk) == _CHUNK_ROWS or size > _CHUNK_CHARACTERS:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def write_table(path: Path, header: Sequence[str], records: Records, exact: bool = False) -> int:
    """Writes the records, and returns the number of cells that got an apostrophe.

    A CSV or TSV file is made for a spreadsheet, unless `exact`: no cell runs as a formula, and text beyond ASCII
    comes with the byte-order mark that Excel needs. The other formats hold text as text without help.
    """
    name = path.name.lower()
    suffix = Path(name.removesuffix(".gz")).suffix
    if suffix in (".xls", ".ods", ".zip"):
        raise UserError(
            f"cannot write {suffix} files: end the name in .csv, .tsv, .xlsx, .json, .jsonl or .parquet"
        )
    opener: Any = gzip.open if name.endswith(".gz") else open
    with opener(path, "wb") as file:
        if suffix in _WRITERS:
            _WRITERS[suffix](file, header, records)
            return 0
        # Whether the mark is needed is known only at the end.
        with tempfile.TemporaryFile(dir=path.parent) as body:
            separator = "\t" if suffix == ".tsv" else ","
            changed, is_ascii = _write_delimited(body, chain([header], records), separator, exact)
            file.write(b"" if exact or is_ascii else "\ufeff".encode())
            body.seek(0)
            shutil.copyfileobj(body, file)
        return changed


def _write_delimited(file: IO[bytes], records: Records, separator: str, exact: bool) -> tuple[int, bool]:
    changed, is_ascii = 0, True
    line = io.StringIO()
    writer = csv.writer(line, delimiter=separator)
    for record in records:
        texts = list(map(cell_text, record))
        written = texts if exact else list(map(guarded, texts))
        if written != texts:
            changed += sum(map(str.__ne__, written, texts))
        writer.writerow(written)
        text = line.getvalue()
        line.seek(0)
        line.truncate()
        is_ascii &= text.isascii()
        file.write(text.encode())
    return changed, is_ascii


def _unique(header: Sequence[str]) -> list[str]:
    """Numbers the repeated names of a header, for formats that store cells by name."""
    names, given, uses = [], set(header), Counter[str]()
    for name in header:
        uses[name] += 1
        while uses[name] > 1 and f"{name}_{uses[name]}" in given:
            uses[name] += 1
        names.append(name if uses[name] == 1 else f"{name}_{uses[name]}")
    return names


def _json_records(header: Sequence[str], records: Records) -> Iterator[bytes]:
    names = _unique(header)
    for record in records:
        cells = (None if cell != cell else cell for cell in record)  # JSON has no NaN
        yield json_text(dict(zip(names, cells, strict=True))).encode(errors="backslashreplace")


def _write_json_lines(file: IO[bytes], header: Sequence[str], records: Records) -> None:
    file.writelines(line + b"\n" for line in _json_records(header, records))


def _write_json(file: IO[bytes], header: Sequence[str], records: Records) -> None:
    file.write(b"[")
    for index, line in enumerate(_json_records(header, records)):
        file.write((b",\n" if index else b"\n") + line)
    file.write(b"\n]\n")


def _write_parquet(file: IO[bytes], header: Sequence[str], records: Records) -> None:
    """Writes every column as text, since a stream does not tell its types in advance."""
    import pyarrow
    import pyarrow.parquet

    schema = pyarrow.schema([(name, pyarrow.string()) for name in _unique(header)])
    with pyarrow.parquet.ParquetWriter(file, schema) as writer:
        for chunk in chunked(records):
            columns = [
                [None if cell is None else cell_text(cell) for cell in cells]
                for cells in zip(*chunk, strict=True)
            ]
            writer.write_table(pyarrow.table(columns, schema=schema))


def _write_xlsx(file: IO[bytes], header: Sequence[str], records: Records) -> None:
    import openpyxl

    if len(header) > MAX_COLUMNS:
        raise UserError(f"an xlsx sheet holds {MAX_COLUMNS:,} columns, and there are more: write a .csv file")
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet("Sheet1")

    def stored(value: Any, row: int) -> Any:
        is_number = isinstance(value, int | float | Decimal) and abs(value) < 10**_XLSX_DIGITS
        if value is None or is_number or (isinstance(value, datetime) and value.tzinfo is None):
            return value
        text = _XLSX_ESCAPED.sub(lambda match: f"_x{ord(match[0]):04X}_", cell_text(value))
        if len(text) > _XLSX_CHARACTERS:
            raise UserError(
                f"row {row} has a cell over xlsx's {_XLSX_CHARACTERS:,} characters: write a .csv file"
            )
        cell = openpyxl.cell.WriteOnlyCell(sheet, text)
        cell.data_type = "s"  # openpyxl takes text that starts with = for a formula
        return cell if text else None

    try:
        for row, record in enumerate(chain([header], records)):
            if row == MAX_SHEET_ROWS:
                raise UserError(
                    f"an xlsx sheet holds {MAX_SHEET_ROWS:,} rows, and there are more: write a .csv file"
                )
            sheet.append([stored(value, row) for value in record])
    finally:
        book.save(file)  # also on failure, since only this removes openpyxl's temporary file


_WRITERS: dict[str, Callable[[IO[bytes], Sequence[str], Records], None]] = {
    ".json": _write_json,
    ".jsonl": _write_json_lines,
    ".ndjson": _write_json_lines,
    ".parquet": _write_parquet,
    ".xlsx": _write_xlsx,
}
