"""Applies reviews to a catalogue: finds the row and the category that each means, after a spreadsheet saved it."""

import logging
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from decimal import Decimal
from functools import cached_property
from pathlib import Path

from pgmwn_fast.data.catalogue import Catalogue
from pgmwn_fast.data.io.cells import unguarded
from pgmwn_fast.data.label_rules import LabelRules
from pgmwn_fast.data.labels import category_indices, category_names, label_key, suggestion
from pgmwn_fast.data.limits import MAX_TEXT_CHARACTERS
from pgmwn_fast.data.relevance import in_one_spelling
from pgmwn_fast.data.reviews import Review, read_reviews
from pgmwn_fast.errors import UserError

_NUMBER = re.compile(r"[+-]?\d{1,40}(?:[.,]\d{1,40})?(?:E\+\d\d)?", re.IGNORECASE)
_SPREADSHEET_DIGITS = 15

logger = logging.getLogger(__name__)


def with_corrections(data: Catalogue, paths: Sequence[Path], known: Sequence[str] = ()) -> Catalogue:
    """Returns `data` with the reviewed labels, and those rows marked. `known` are categories beside its own."""
    reviews: list[Review] = []
    for path in paths:
        found = list(read_reviews(path, data.id_column, data.reading.text_columns))
        if not found:
            raise UserError(f"{path} has no category filled in under 'reviewed_category'")
        reviews += found
    return with_reviews(data, reviews, known)


def with_reviews(data: Catalogue, reviews: Sequence[Review], known: Sequence[str] = ()) -> Catalogue:
    rows, names = data.every_row(), category_names([*data.labels, *known])
    name_of, finder = _categories_of(reviews, data, names), _RowFinder(rows)
    labels, first_review = list(rows.labels), dict[int, Review]()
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
    reviewed = [row in first_review for row in range(len(rows))]
    corrected = replace(rows, labels=labels, reviewed=reviewed, labels_before_review=rows.labels)
    return corrected.labelled("--data")


def _categories_of(reviews: Sequence[Review], data: Catalogue, names: Sequence[str]) -> dict[str, str]:
    """Maps each reviewed cell to its category, or to "" for a placeholder."""
    first = {review.category: review for review in reversed(reviews)}
    rules, by_key = LabelRules(list(first), data.reading, names), {label_key(name): name for name in names}
    name_of = {}
    for cell, review in first.items():
        label = cell if label_key(cell) in by_key else rules.labels[cell].name
        label = in_one_spelling([label], names)[0] if data.queries else label
        if not label or label_key(label) in by_key:
            name_of[cell] = by_key.get(label_key(label), "")
            continue
        (index,) = category_indices([label], names)
        codes = names[index : index + 1] or [name for name in names if _could_become(name, label)]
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


def _words(text: str) -> str:
    """Drops what a save may change without changing the text: spacing, Unicode form and a guarding apostrophe."""
    return " ".join(unicodedata.normalize("NFC", unguarded(text)[:MAX_TEXT_CHARACTERS]).split())


def _outline(text: str) -> str:
    """Returns the text as the narrowest encoding would save it, with a question mark for each other character."""
    return _words(text).encode("ascii", "replace").decode()


def _could_be_saved_as(original: str, saved: str) -> bool:
    """Tells whether the texts are equal, but for characters beyond ASCII that became question marks."""
    pairs = zip(_words(original), _words(saved), strict=True)
    return _outline(original) == _outline(saved) and all(after in (before, "?") for before, after in pairs)


def _index(keys: Iterable[str]) -> dict[str, list[int]]:
    index = defaultdict(list)
    for row, key in enumerate(keys):
        index[key].append(row)
    return dict(index)


class _RowFinder:
    def __init__(self, rows: Catalogue) -> None:
        self._rows = rows

    @cached_property
    def _by_id(self) -> dict[str, list[int]]:
        return _index(unguarded(cell.strip()) for cell in self._rows.ids or ())

    @cached_property
    def _by_words(self) -> dict[str, list[int]]:
        return _index(map(_words, self._rows.titles))

    @cached_property
    def _by_outline(self) -> dict[str, list[int]]:
        return _index(map(_outline, self._rows.titles))

    @cached_property
    def _by_number(self) -> dict[str, list[int]]:
        return _index(map(str, self._rows.row_numbers))

    def rows_of(self, review: Review) -> list[int]:
        """Finds the rows that a review means.

        Among rows with the same text, the label that was reviewed and then the row number choose. Rows that
        neither tells apart are all meant.
        """
        data = self._rows
        if data.ids and review.id:
            rows, sought = self._with_id(review, data.ids), f"the id {review.id!r}"
        elif review.title:
            rows, sought = self._with_title(review), f"the title {review.title[:80]!r}"
        elif review.row:
            rows, sought = self._by_number.get(review.row, []), f"the number {review.row!r}"
            if review.old_category:  # the only sign that the rows have not moved
                rows, sought = (
                    self._as_labelled(rows, review),
                    f"{sought} and the label {review.old_category!r}",
                )
        else:
            lack = "--data has no id column" if review.id else "it has no id"
            raise UserError(f"{review.location} names no row: {lack}, and the line has no 'title' or 'row'")
        if not rows:
            raise UserError(f"{review.location}: no row of --data has {sought}. Mend or delete that line")
        rows = self._as_labelled(rows, review) or rows
        return self._as_numbered(rows, review) or rows

    def _as_labelled(self, rows: list[int], review: Review) -> list[int]:
        key = label_key(review.old_category)
        return [row for row in rows if key and label_key(self._rows.labels[row]) == key]

    def _as_numbered(self, rows: list[int], review: Review) -> list[int]:
        return [row for row in rows if str(self._rows.row_numbers[row]) == review.row]

    def _with_text(self, rows: Iterable[int], review: Review) -> list[int]:
        """Keeps those of `rows` that have the review's text or, if none has, could have been saved as it."""
        data = self._rows
        if data.queries and review.query:
            rows = [row for row in rows if _could_be_saved_as(data.queries[row], review.query)]
        rows = [row for row in rows if _could_be_saved_as(data.titles[row], review.title)]
        return [row for row in rows if _words(data.titles[row]) == _words(review.title)] or rows

    def _alike(self, review: Review) -> list[int]:
        rows = self._by_words.get(_words(review.title), [])
        if not rows and "?" in review.title:
            rows = self._by_outline.get(_outline(review.title), [])
        return self._with_text(rows, review)

    def _with_id(self, review: Review, ids: Sequence[str]) -> list[int]:
        with_id = self._by_id.get(review.id, [])
        rows = self._with_text(with_id, review)
        if rows or not review.title:
            return rows or with_id
        alike = self._alike(review)
        rows = [row for row in alike if _could_become(ids[row].strip(), review.id)]
        if with_id and alike and not rows:
            raise UserError(
                f"{review.location}: the id {review.id!r} and the title {review.title[:80]!r} are those of different "
                "rows of --data. If its rows were numbered anew, delete the id column of the reviews"
            )
        return rows or with_id  # its title has been edited since

    def _with_title(self, review: Review) -> list[int]:
        rows = self._alike(review)
        titles = {_words(self._rows.titles[row]) for row in rows}
        if titles <= {_words(review.title)}:
            return rows
        # Question marks alone fit any title with words of those lengths.
        is_telling = any(map(str.isalpha, _outline(review.title))) or self._as_numbered(rows, review)
        if len(titles) > 1 or not is_telling:
            raise UserError(
                f"{review.location}: {review.title[:80]!r} is no title of --data, and too little is left of it to "
                'tell its row. Save the reviews as "CSV UTF-8" or xlsx, which keep every script'
            )
        return rows
