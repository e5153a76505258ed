"""Applies the categories that a person filled into an audit file, as a spreadsheet saved it."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from decimal import Decimal
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from pgmwn_fast.data.catalogue import Catalogue
from pgmwn_fast.data.columns import ID_NAMES, LABEL_NAMES, REVIEWED_NAMES
from pgmwn_fast.data.io.cells import cell_text, unguarded
from pgmwn_fast.data.io.table import open_table
from pgmwn_fast.data.labels import LabelRules, category_names, label_key, suggestion
from pgmwn_fast.data.relevance import in_one_spelling
from pgmwn_fast.errors import UserError

_NUMBER = re.compile(r"[+-]?\d{1,40}(?:[.,]\d{1,40})?(?:E\+\d\d)?", re.IGNORECASE)
_SPREADSHEET_DIGITS = 15

logger = logging.getLogger(__name__)


class _Review(NamedTuple):
    """The cells of one reviewed record. Those of a missing column are empty."""

    location: str
    category: str
    id: str
    row: str
    title: str
    query: str


def with_corrections(data: Catalogue, paths: Sequence[Path], known: Sequence[str] = ()) -> Catalogue:
    """Returns `data` with the reviewed labels, and those rows marked. `known` are categories beside its own."""
    rows, names = data.every_row(), category_names([*data.labels, *known])
    reviews = [review for path in paths for review in _reviews(path, data.id_column)]
    name_of, finder = _categories_of(reviews, data, names), _RowFinder(rows)
    labels, first_review = list(rows.labels), dict[int, _Review]()
    for review in reviews:
        for row in finder.rows_of(review):
            first = first_review.setdefault(row, review)
            labels[row] = name_of[review.category]
            if name_of[first.category] != labels[row]:
                raise UserError(
                    f"{review.location} gives {review.category!r} to a row that "
                    f"{first.location} gives {first.category!r}"
                )
    changed = sum(label_key(labels[row]) != label_key(rows.labels[row]) for row in first_review)
    logger.info("--corrections: %d rows were reviewed, and %d have a new label.", len(first_review), changed)
    corrected = replace(rows, labels=labels, reviewed=[row in first_review for row in range(len(rows))])
    return corrected.labelled("--data")


def _reviews(path: Path, id_column: str | None) -> Iterator[_Review]:
    others = [[id_column] if id_column else ID_NAMES, ["row"], ["title"], ["query"]]
    table = open_table(path, [(*REVIEWED_NAMES, *LABEL_NAMES), *others], every_column=True)
    # In an audit, `category` is the label in doubt.
    is_audit = any(table.find([name]) is not None for name in ("suspicion", "suggested category"))
    names = REVIEWED_NAMES if is_audit else (*REVIEWED_NAMES, *LABEL_NAMES)
    if table.find(names) is None:
        raise UserError(f"{path} has no column 'reviewed_category'. Its header has {table.header[:20]}")
    columns = [table.require(names, "--corrections"), *map(table.find, others)]
    if id_column and columns[1] is None:
        columns[1] = table.find(ID_NAMES[:1])
    is_empty = True
    for number, record in enumerate(table.records(), start=1):
        cells = ["" if column is None else unguarded(cell_text(record[column]).strip()) for column in columns]
        if cells[0]:
            is_empty = False
            yield _Review(f"{path}, row {number}", *cells)
    if is_empty:
        raise UserError(f"{path} has no category filled in under {table.header[columns[0] or 0]!r}")


def _categories_of(reviews: Sequence[_Review], data: Catalogue, names: Sequence[str]) -> dict[str, str]:
    """Maps each reviewed cell to its category, or to "" for a placeholder."""
    first = {review.category: review for review in reversed(reviews)}
    rules, by_key = LabelRules(first, data.reading, names), {label_key(name): name for name in names}
    name_of = {}
    for cell, review in first.items():
        label = cell if label_key(cell) in by_key else rules.read(cell).name
        label = in_one_spelling([label], names)[0] if data.queries else label
        if not label or label_key(label) in by_key:
            name_of[cell] = by_key.get(label_key(label), "")
            continue
        codes = [name for name in names if _could_become(name, label)]
        if len(codes) != 1:
            raise UserError(
                f"{review.location}: {cell!r} is not a category of --data.{suggestion(label, names)} "
                "To start a new one, label a row of --data with it"
            )
        name_of[cell] = codes[0]
    return name_of


def _could_become(original: str, saved: str) -> bool:
    """Tells whether a spreadsheet could have saved `original` so: 007 as 7, or a barcode as 4.00638E+12."""
    if not (_NUMBER.fullmatch(original) and _NUMBER.fullmatch(saved)):
        return False
    before, after = (Decimal(text.replace(",", ".")) for text in (original, saved))
    last_digit = after.adjusted() + 1 - _SPREADSHEET_DIGITS
    if "e" in saved.lower():  # only the digits that were shown are left
        last_digit = int(after.as_tuple().exponent)
    return abs(before - after) < Decimal(10) ** last_digit


def _letters(text: str) -> str:
    """Drops all that a save in a narrow encoding may turn into question marks."""
    return re.sub("[^0-9a-z]", "", text.lower())


def _is_same_text(original: str, saved: str) -> bool:
    return original.split() == saved.split() or ("?" in saved and _letters(original) == _letters(saved))


class _RowFinder:
    def __init__(self, rows: Catalogue) -> None:
        self._rows = rows

    @staticmethod
    def _index(keys: Iterator[str]) -> dict[str, list[int]]:
        index = defaultdict(list)
        for row, key in enumerate(keys):
            index[key].append(row)
        return dict(index)

    @cached_property
    def _by_id(self) -> dict[str, list[int]]:
        return self._index(unguarded(cell.strip()) for cell in self._rows.ids or ())

    @cached_property
    def _by_words(self) -> dict[str, list[int]]:
        return self._index(" ".join(title.split()) for title in self._rows.titles)

    @cached_property
    def _by_letters(self) -> dict[str, list[int]]:
        return self._index(map(_letters, self._rows.titles))

    @cached_property
    def _by_number(self) -> dict[str, list[int]]:
        return self._index(map(str, self._rows.row_numbers))

    def rows_of(self, review: _Review) -> list[int]:
        """Finds the rows that a review means.

        Where several fit, the text and then the row number choose. Rows that are alike in all of these are all
        meant.
        """
        data = self._rows

        def has_text(row: int) -> bool:
            has_query = not (data.queries and review.query) or _is_same_text(data.queries[row], review.query)
            return has_query and _is_same_text(data.titles[row], review.title)

        def with_text(fits: Callable[[int], bool] = lambda _: True) -> list[int]:
            # Titles in another script all have the same `_letters`, so that index is only for damaged ones.
            if "?" in review.title:
                alike = self._by_letters.get(_letters(review.title), ())
            else:
                alike = self._by_words.get(" ".join(review.title.split()), ())
            return [row for row in alike if has_text(row) and fits(row)]

        ids = data.ids
        if ids and review.id:
            with_id, sought = self._by_id.get(review.id, []), f"the id {review.id!r}"
            rows = list(filter(has_text, with_id))
            if not rows and _NUMBER.fullmatch(review.id):
                rows = with_text(lambda row: _could_become(ids[row].strip(), review.id))
            rows = rows or with_id  # its title has been edited since
        elif review.title:
            rows, sought = with_text(), f"the title {review.title[:80]!r}"
        elif review.row:
            rows, sought = self._by_number.get(review.row, []), f"the number {review.row!r}"
        else:
            lack = "--data has no id column" if review.id else "it has no id"
            raise UserError(f"{review.location} names no row: {lack}, and the line has no 'title' or 'row'")
        if not rows:
            raise UserError(f"{review.location}: no row of --data has {sought}. Mend or delete that line")
        return [row for row in rows if str(data.row_numbers[row]) == review.row] or rows
