"""Reads titles and labels from lists, arrays, Series and DataFrames."""

import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pgmwn_fast.data.catalogue import Catalogue
from pgmwn_fast.data.column_checks import refuse_leaks, useful_columns
from pgmwn_fast.data.columns import LOCALE_NAMES, PRODUCT_DETAILS, plain_name
from pgmwn_fast.data.guessing import Column, sampled_cells
from pgmwn_fast.data.io.cells import cell_text, join_text
from pgmwn_fast.data.reading import Reading
from pgmwn_fast.data.reviews import Review
from pgmwn_fast.data.texts import Texts, texts_in
from pgmwn_fast.errors import UserError

_SAMPLE_ROWS = 3000

logger = logging.getLogger(__name__)


def _cells(values: Any, name: str) -> np.ndarray:
    """Converts `values` to an array of objects, with None for what pandas counts as missing."""
    cells = np.array(values, dtype=object)  # a string array would pad every title to the longest
    if cells.ndim not in (1, 2):
        raise UserError(
            f"{name} must have an entry per product, as a list, array or Series has: it is a {type(values).__name__}"
        )
    if hasattr(values, "isna"):
        cells[np.asarray(values.isna())] = None
    return cells


def labels_of(values: Any, name: str = "y") -> list[Any]:
    cells = _cells(values, name)
    if cells.size != len(cells):
        raise UserError(f"{name} must have one value per product, and has {cells.shape[1]}")
    return cells.ravel().tolist()


def plain_value(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


def classes_of(labels: list[Any], y: Any) -> np.ndarray:
    """Returns the distinct `labels`, sorted, in the type that they had in `y`."""
    try:
        distinct = sorted({plain_value(label) for label in labels})
    except TypeError:
        distinct = [None]
    if not isinstance(distinct[0], str | int | float):
        kinds = ", ".join(sorted({type(label).__name__ for label in labels}))
        raise UserError(f"the labels must be all text or all numbers, and are: {kinds}")
    if isinstance(distinct[0], str):
        return np.array(distinct, object)
    dtype = getattr(y, "dtype", None)
    is_numeric_array = isinstance(dtype, np.dtype) and dtype.kind in "biuf"
    return np.array(distinct, dtype if is_numeric_array else None)


def as_label_of(classes: np.ndarray, label: Any) -> Any:
    """Converts `label` to text or to a number, whichever `classes` are."""
    text = cell_text(label).strip()
    if classes.dtype == object:
        return text
    try:
        return float(text) if classes.dtype.kind == "f" else int(text)
    except ValueError:
        raise UserError(
            f"the model's labels are numbers such as {classes[0]}, and {label!r} is not"
        ) from None


def reviews_of(table: Any) -> list[Review]:
    """Reads the filled-in rows of a DataFrame, or of a dict of columns, that is like `Categorizer.review_queue_`."""
    header = list(getattr(table, "columns", table)) if isinstance(table, Iterable) else []
    if "reviewed_category" not in header:
        raise UserError(
            "corrections must be a table with the column 'reviewed_category', such as review_queue_"
        )
    categories = labels_of(table["reviewed_category"], "reviewed_category")

    def texts(name: str) -> list[str]:
        cells = labels_of(table[name], name) if name in header else [None] * len(categories)
        return [cell_text(cell).strip() for cell in cells]

    records = zip(*map(texts, ("reviewed_category", "row", "title", "query", "category")), strict=True)
    reviews = [
        Review(f"corrections, row {number}", category, "", row, title, query, "", "", old_category)
        for number, (category, row, title, query, old_category) in enumerate(records, start=1)
        if category
    ]
    if not reviews:
        raise UserError("corrections has no category filled in under 'reviewed_category'")
    return reviews


def one_or_many(labels: Any) -> Any:
    return [labels] if isinstance(labels, str) or not isinstance(labels, Iterable) else labels


def new_categories_of(categories: Any, reading: Reading) -> list[tuple[Any, list[str]]]:
    """Reads labels and their titles from a mapping, from such pairs, or from labels alone."""
    items = categories.items() if isinstance(categories, Mapping) else one_or_many(categories)
    new = []
    for item in items:
        label, titles = item if isinstance(item, tuple) else (item, None)
        if titles is None or isinstance(titles, str):
            titles = [titles]
        new.append((plain_value(label), list(texts_of(titles, reading)[0].titles)))
    return new


def _find(header: list[str], names: Sequence[str]) -> int | None:
    plain = [plain_name(column) for column in header]
    for name in names:
        if name in header:
            return header.index(name)
        if plain_name(name) in plain:
            return plain.index(plain_name(name))
    return None


def _require(header: list[str], names: Sequence[str], parameter: str) -> int:
    index = _find(header, names)
    if index is None:
        raise UserError(
            f"X has no column {names[0]!r}. Its columns are {header[:60]}: choose with {parameter}"
        )
    return index


def _records(frame: Any, columns: Sequence[int]) -> list[list[Any]]:
    return _cells(frame[[frame.columns[index] for index in columns]], "X").tolist()


def texts_of(values: Any, reading: Reading) -> tuple[Texts, Reading]:
    """Returns the texts, and `reading` with the columns that gave them."""
    if not hasattr(values, "columns"):
        return _unnamed_texts(_cells(values, "X"), reading), reading
    header = [str(column) for column in values.columns]
    absent = reading.absent_details(lambda name: _find(header, [name]) is not None)
    if absent:
        logger.warning("X has no column %s, so the model answers without it.", " or ".join(map(repr, absent)))
    wanted = [names for names in reading.text_names() if names[0] not in absent]
    is_only_column = len(header) == 1 and not reading.text_columns
    text = [0] if is_only_column else [_require(header, names, "text_columns") for names in wanted]
    others = []
    if reading.has_queries:
        details = [_find(header, names) for names in PRODUCT_DETAILS if reading.takes_details()]
        text += [index for index in details if index is not None and index not in text]
        others = [_require(header, reading.query_names(), "query_column"), _find(header, LOCALE_NAMES)]
    if not reading.text_columns:
        reading = replace(reading, text_columns=(header[text[0]],), found_by_name=(header[text[0]],))
    columns = [index for index in (*text, *others) if index is not None]
    names, has_locale = [header[index] for index in text], len(columns) == len(text) + 2
    return texts_in(_records(values, columns), names, reading.has_queries, has_locale), reading


def _unnamed_texts(cells: np.ndarray, reading: Reading) -> Texts:
    """Reads an array's columns as the model's `text_columns` if it has as many, or else as one text."""
    rows = (cells[:, None] if cells.ndim == 1 else cells).tolist()
    width = 1 if cells.ndim == 1 else cells.shape[1]
    if reading.has_queries:
        if width < 2 and rows:
            raise UserError("for relevance, each row of X must have a query, and then the product's text")
        return texts_in([[join_text(row[1:]), row[0]] for row in rows], [""], True, False)
    if width == len(reading.text_columns) > 1:
        return texts_in(rows, reading.text_columns, False, False)
    return Texts([join_text(row) for row in rows])


def check_columns(values: Any, data: Catalogue) -> None:
    """Refuses a DataFrame's text columns that repeat the label, and names the unused ones that look useful."""
    if not hasattr(values, "columns"):
        return
    header, step = [str(column) for column in values.columns], math.ceil(len(values) / _SAMPLE_ROWS)
    cells = map(sampled_cells, _cells(values[::step], "X").T)
    columns = [Column(index, header[index], column) for index, column in enumerate(cells)]
    labels, separator = data.labels_at(range(1, len(values) + 1, step)), data.reading.category_separator
    text = [_require(header, names, "text_columns") for names in data.reading.text_names()]
    refuse_leaks("X", [columns[index] for index in text], labels, separator)
    unused = [column for column in columns if column.index not in text and column.values]
    useful = [] if data.queries else useful_columns(unused, labels, separator)
    if useful:
        message = "These columns look useful too: %s. If new products have them, add them to text_columns."
        logger.info(message, ", ".join(map(repr, useful)))
