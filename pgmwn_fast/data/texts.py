"""Defines what a model reads of a row, and finds it in a file's columns."""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pgmwn_fast.data.choice import ColumnChooser
from pgmwn_fast.data.columns import LOCALE_NAMES, PRODUCT_DETAILS, Wanted
from pgmwn_fast.data.fields import Fields, fields_of, title_place
from pgmwn_fast.data.io.cells import cell_text, join_text
from pgmwn_fast.data.io.source import FileOptions
from pgmwn_fast.data.io.table import Table, open_table
from pgmwn_fast.data.limits import MAX_TEXT_CHARACTERS
from pgmwn_fast.data.products import with_products
from pgmwn_fast.data.reading import Reading
from pgmwn_fast.errors import UserError


@dataclass(frozen=True)
class Texts:
    titles: Sequence[str]
    queries: Sequence[str] | None = None
    locales: Sequence[str] | None = None
    fields: Sequence[Fields] | None = None
    """If there are several text columns. `titles` then has them joined."""

    def __len__(self) -> int:
        return len(self.titles)

    def select(self, rows: Iterable[int] | slice) -> "Texts":
        indices = range(len(self))[rows] if isinstance(rows, slice) else list(rows)

        def selected[Cell](cells: Sequence[Cell] | None) -> list[Cell] | None:
            return None if cells is None else [cells[row] for row in indices]

        titles = [self.titles[row] for row in indices]
        return Texts(titles, selected(self.queries), selected(self.locales), selected(self.fields))


@dataclass(frozen=True)
class TextColumns:
    table: Table
    chooser: ColumnChooser
    own_columns: int
    """How many of the table's columns are the file's. The others come from --products."""
    text: list[int]
    query: int | None
    locale: int | None

    @classmethod
    def of(
        cls, path: Path, reading: Reading, options: FileOptions, others: Wanted, every_column: bool = False
    ) -> "TextColumns":
        """Opens a file and finds its text columns. `others` are further columns that the caller will look for."""
        query_names = [reading.query_names()] if reading.has_queries else []
        details = PRODUCT_DETAILS if reading.takes_details() else ()
        table = open_table(
            path, [*reading.text_names(), *query_names, *others], options, every_column or reading.has_queries
        )
        own_columns = len(table.header)
        table = with_products(table, options.products, [*reading.text_names(), *details])
        if reading.has_queries and table.find(reading.text_names()[0]) is None and not options.products:
            raise UserError(
                f"{path} has no product text: give the file that has it as --products. "
                f"{table.offer_columns('--text-column')}"
            )
        chooser = ColumnChooser(table, reading)
        text = chooser.text()
        text += [column for column in map(table.find, details) if column is not None and column not in text]
        query = table.require(query_names[0], "--query-column") if query_names else None
        return cls(table, chooser, own_columns, text, query, table.find(LOCALE_NAMES))

    @property
    def names(self) -> list[str]:
        return [self.table.header[column] for column in self.text]

    @property
    def columns(self) -> list[int]:
        return [*self.text, *(column for column in (self.query, self.locale) if column is not None)]

    def read(self, records: Sequence[Sequence[Any]]) -> Texts:
        """Takes the texts from records that start with the cells of `columns`."""
        return texts_in(records, self.names, self.query is not None, self.locale is not None)


def texts_in(
    records: Sequence[Sequence[Any]], names: Sequence[str], has_query: bool, has_locale: bool
) -> Texts:
    """Reads records that start with the text columns `names`, then any query, then any locale.

    A pair with no query gets no title either.
    """
    count, queries, locales, fields = len(names), None, None, None
    first_cells = [record[0] for record in records]
    if count == 1 and set(map(type, first_cells)) == {str}:  # the same result, sooner
        titles = [text.strip()[:MAX_TEXT_CHARACTERS] for text in map(cell_text, first_cells)]
    else:
        titles = [join_text(record[:count])[:MAX_TEXT_CHARACTERS] for record in records]
    if has_query:
        queries = [sys.intern(join_text([record[count]])[:MAX_TEXT_CHARACTERS]) for record in records]
        titles = [query and title for query, title in zip(queries, titles, strict=True)]
    elif count > 1:
        place = title_place(names)
        fields = [fields_of(record[:count], place) for record in records]
    if has_locale:
        locales = [sys.intern(cell_text(record[count + has_query]).strip().casefold()) for record in records]
    return Texts(titles, queries, locales, fields)
