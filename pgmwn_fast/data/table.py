"""Reads a CSV file as text cells, and finds its columns."""

import csv
import gzip
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from pgmwn_fast.errors import UserError

# Best first.
TEXT_NAMES = ("title", "product title", "product name", "name", "text")
LABEL_NAMES = ("category", "product category", "categories", "label")
ID_NAMES = ("id", "product id", "item id", "sku", "asin")

_SEPARATORS = ",;\t|"
_HEADER_WITHIN_LINES = 20


def _plain_name(name: str) -> str:
    return " ".join(name.replace("_", " ").casefold().split())


@dataclass
class Table:
    path: Path
    header: list[str]
    records: Iterator[list[str]]
    """Each is as long as the header."""

    def find(self, names: Sequence[str]) -> int | None:
        """The index of the first of `names` that is a column, whatever its case."""
        for name in names:
            matches = [i for i, column in enumerate(self.header) if _plain_name(column) == _plain_name(name)]
            exact = [i for i in matches if self.header[i] == name]
            if len(exact or matches) > 1:
                raise UserError(f"{self.path} has {len(matches)} columns named {name!r}: rename all but one")
            if matches:
                return (exact or matches)[0]
        return None

    def require(self, name: str | None, usual_names: Sequence[str], option: str) -> int:
        index = self.find([name] if name else usual_names)
        if index is None:
            columns = ", ".join(repr(column[:40]) for column in self.header[:50])
            raise UserError(
                f"{self.path} has no column {name or usual_names[0]!r}. Its columns are {columns}: "
                f"choose with {option}"
            )
        return index

    def text_columns(self, names: Sequence[str]) -> list[int]:
        return [self.require(name, TEXT_NAMES, "--text-column") for name in names or [""]]


def join_text(record: Sequence[str], columns: Sequence[int]) -> str:
    return " ".join(filter(None, (record[column].strip() for column in columns)))


@contextmanager
def open_table(path: Path, text_columns: Sequence[str] = ()) -> Iterator[Table]:
    """The header is the first line that names a text column, so a heading above it does no harm."""
    try:
        with (gzip.open if path.suffix == ".gz" else open)(
            path, "rt", encoding="utf-8-sig", newline=""
        ) as file:
            head = list(islice(file, _HEADER_WITHIN_LINES))
            start, separator = _find_header(path, head, text_columns or TEXT_NAMES)
            rows = _parse(path, chain(head[start:], file), separator, start)
            _, header = next(rows)
            yield Table(path, header, _records(path, rows, len(header)))
    except UnicodeDecodeError:
        raise UserError(f'{path} is not UTF-8 text: save it as "CSV UTF-8"') from None
    except (EOFError, gzip.BadGzipFile) as error:
        raise UserError(f"{path} is not a whole gzip file: {error}") from None


def _find_header(path: Path, head: Sequence[str], names: Sequence[str]) -> tuple[int, str]:
    wanted = {_plain_name(name) for name in names}
    lines = []
    for number, line in enumerate(head):
        if line.strip():
            sample = line[: csv.field_size_limit()]
            splits = {separator: next(csv.reader([sample], delimiter=separator)) for separator in _SEPARATORS}
            separator = max(splits, key=lambda candidate: len(splits[candidate]))
            if wanted & {_plain_name(cell) for cell in splits[separator]}:
                return number, separator
            lines.append((number, separator))
    if not lines:
        raise UserError(f"{path} is empty")
    return lines[0]


def _parse(path: Path, lines: Iterator[str], separator: str, skipped: int) -> Iterator[tuple[int, list[str]]]:
    """Each row with the line that it starts on."""
    reader = csv.reader(lines, delimiter=separator, strict=True)
    line = skipped + 1
    try:
        for row in reader:
            yield line, row
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{path}, line {line}: {error}. Look for a cell that opens with a quote mark and does not end with one"
        ) from None


def _records(path: Path, rows: Iterator[tuple[int, list[str]]], width: int) -> Iterator[list[str]]:
    for line, row in rows:
        if not row and width > 1:  # an empty line; with one column, it is an empty cell
            continue
        if any(cell.strip() for cell in row[width:]):
            raise UserError(
                f"{path}, line {line}: {len(row)} cells under a header of {width}. "
                "Put quote marks around a cell that contains the separator"
            )
        yield row[:width] + [""] * (width - len(row))
