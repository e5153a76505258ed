"""Chooses a table's text, label and id columns: by their names where those are known, or else by their values."""

import logging
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import islice

from pgmwn_fast.data import guessing, hints
from pgmwn_fast.data.columns import ID_NAMES, LABEL_NAMES, TEXT_NAMES, base_name, count_wanted, numbered_names
from pgmwn_fast.data.guessing import Column
from pgmwn_fast.data.io.cells import cell_text, join_text
from pgmwn_fast.data.io.table import Table
from pgmwn_fast.data.label_cells import is_placeholder
from pgmwn_fast.data.platforms import Platform, platform_of
from pgmwn_fast.data.reading import Reading
from pgmwn_fast.errors import AmbiguityError, UserError

_FIRST_ROWS = 200

logger = logging.getLogger(__name__)


class ColumnChooser:
    def __init__(self, table: Table, reading: Reading) -> None:
        self._table, self._reading = table, reading

    @cached_property
    def platform(self) -> Platform | None:
        first = next(self._table.records(range(min(len(self._table.header), 2))), ())
        return platform_of(self._table.header, list(map(cell_text, first)))

    def text(self) -> list[int]:
        table, names = self._table, self._reading.text_names()
        if len(names) > 1 or self._reading.has_queries or not self._reading.may_choose_text():
            for name in self._reading.absent_details(lambda name: table.find([name]) is not None):
                logger.warning("%s has no column %r, so the model answers without it.", table.path, name)
                names.remove((name,))
            return [table.require(choices, "--text-column") for choices in names]
        named = table.find_all(names[0])
        filled = self._first_filled(named, bool)
        if filled is not None and not self._is_doubtful_text(filled):
            return [table.unique(filled)]
        likely = guessing.likely_titles(self._sample(), table.find_all(self._reading.label_names()[0])[:1])
        if len(likely) > 1:
            raise self._ambiguity("titles", "--text-column", likely)
        if likely:
            return [likely[0].index]
        return [table.require(names[0], "--text-column") if filled is None else filled]

    def labels(self, text: Sequence[int]) -> list[int]:
        """Returns the label's column, or the columns of its levels."""
        table, names = self._table, self._reading.label_names()
        if self._reading.has_queries or not self._reading.may_choose_label():
            return [table.require(choices, "--label-column") for choices in names]
        named = table.find_all([*names[0], *(self.platform.labels if self.platform else ())])
        named = [column for column in named if not self._holds_kinds(column)]
        filled = self._first_filled(named, lambda cell: not is_placeholder(cell))
        if filled is not None:
            return [table.unique(filled)]
        likely = guessing.likely_labels(self._sample(), text, needs_hint=bool(named or self.platform))
        if len(likely) > 1 and not guessing.numbered_levels(likely):
            raise self._ambiguity("categories", "--label-column", likely, may_nest=True)
        if likely:
            return [column.index for column in guessing.numbered_levels(likely)]
        if named:
            return named[:1]
        raise UserError(
            f"{table.path} has no column {names[0][0]!r}. {table.offer_columns('--label-column')}"
        )

    def id(self) -> int | None:
        named = self._table.find_all(ID_NAMES)
        return next(filter(self._first_cells, named), self._table.find(ID_NAMES))

    def _first_cells(self, column: int) -> list[str]:
        cells = (cell_text(cell).strip() for (cell,) in islice(self._table.records([column]), _FIRST_ROWS))
        return list(filter(None, cells))

    def _is_doubtful_text(self, column: int) -> bool:
        """Tells whether a column with a title's name holds item numbers, or is an attribute that few products have."""
        cells = self._first_cells(column)
        if cells and all(map(guessing.is_code, cells)) and not hints.TITLE.is_in(self._table.header[column]):
            return True
        if self.platform or self._reading.text_columns:  # rows of variants have no title
            return False
        rows = sum(1 for _ in islice(self._table.records([column]), _FIRST_ROWS))
        return len(cells) < guessing.SPARSE_SHARE * rows

    def _holds_kinds(self, column: int) -> bool:
        """Tells whether a "Product Type" column says "simple" or "physical", as it does on many platforms."""
        is_type = base_name(self._table.header[column]) == "producttype"
        return is_type and all(map(guessing.is_no_category, self._first_cells(column) or [""]))

    def _first_filled(self, columns: list[int], counts: Callable[[str], bool]) -> int | None:
        """Returns the first of `columns` with a cell that `counts`. It reads on only while a better one is empty."""
        best = len(columns)
        for record in self._table.records(columns) if columns else ():
            best = next((place for place in range(best) if counts(join_text([record[place]]))), best)
            if best == 0:
                break
        return columns[best] if best < len(columns) else None

    @cached_property
    def _columns(self) -> list[Column]:
        return guessing.sample_rows(self._table, range(len(self._table.header)))[1]

    def _sample(self) -> list[Column]:
        """Returns the columns to guess from, unless their names turn out to be a product."""
        table, columns = self._table, self._columns
        is_named = (
            count_wanted(table.header, [TEXT_NAMES, LABEL_NAMES, ID_NAMES])
            or not table.content.has_header_row
        )
        if is_named or not columns or not guessing.header_is_a_row(columns):
            return columns
        names = numbered_names(len(table.header))
        columns = [Column(column.index, "", column.cells) for column in columns]
        text = (guessing.likely_titles(columns) or columns)[0].index
        flags = f"--text-column {names[text]}"
        for label in guessing.likely_labels(columns, [text], needs_hint=False)[:1]:
            flags += f" --label-column {names[label.index]}"
        raise UserError(
            f"{table.path} has no header row: it starts with {[name[:40] for name in table.header[:8]]}. "
            f"To read all its rows, name the columns by their places, as in: {flags}"
        )

    def _ambiguity(
        self, what: str, flag: str, columns: list[Column], may_nest: bool = False
    ) -> AmbiguityError:
        choices = [[flag, column.name] for column in columns[:8]]
        if may_nest and guessing.nest(columns):
            choices.append([flag, *(column.name for column in columns)])
        examples = ", ".join(
            f"{column.name!r} ({next(iter(column.values))[:40]!r})" for column in columns[:8]
        )
        return AmbiguityError(
            f"{self._table.path} has several columns that could hold the {what}: {examples}", choices
        )
