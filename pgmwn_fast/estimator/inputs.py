"""Reads titles and labels from lists, arrays, Series and DataFrames, with no import of a DataFrame library."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pgmwn_fast.data.columns import plain_name
from pgmwn_fast.data.io.cells import cell_text, join_text
from pgmwn_fast.data.reading import Reading
from pgmwn_fast.data.reviews import Review
from pgmwn_fast.errors import UserError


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

    records = zip(*map(texts, ("reviewed_category", "row", "title", "category")), strict=True)
    reviews = [
        Review(f"corrections, row {number}", category, "", row, title, "", "", "", old_category)
        for number, (category, row, title, old_category) in enumerate(records, start=1)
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
        new.append((plain_value(label), titles_of(titles, reading)[0]))
    return new


def _column(header: list[str], names: Sequence[str]) -> int:
    plain = [plain_name(column) for column in header]
    for name in names:
        if name in header:
            return header.index(name)
        if plain_name(name) in plain:
            return plain.index(plain_name(name))
    raise UserError(f"X has no column {names[0]!r}. Its columns are {header[:60]}: choose with text_columns")


def titles_of(values: Any, reading: Reading) -> tuple[list[str], Reading]:
    """Returns the texts, and `reading` with the columns that gave them. Columns with no names are all joined."""
    if hasattr(values, "columns"):
        header = [str(column) for column in values.columns]
        is_only_column = len(header) == 1 and not reading.text_columns
        chosen = [0] if is_only_column else [_column(header, names) for names in reading.text_names()]
        if not reading.text_columns:
            reading = replace(reading, text_columns=(header[chosen[0]],), found_by_name=(header[chosen[0]],))
        values = values[[values.columns[index] for index in chosen]]
    cells = _cells(values, "X")
    rows = cells[:, None] if cells.ndim == 1 else cells
    return [join_text(row) for row in rows.tolist()], reading
