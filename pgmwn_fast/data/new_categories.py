"""Reads the file of `add-categories`, which has a category per row, with or without a title."""

from collections.abc import Sequence
from pathlib import Path

from pgmwn_fast.data.choice import ColumnChooser
from pgmwn_fast.data.io.cells import join_text
from pgmwn_fast.data.io.source import FileOptions
from pgmwn_fast.data.io.table import open_table
from pgmwn_fast.data.label_column import LabelColumn, label_cells
from pgmwn_fast.data.labels import category_indices, category_names
from pgmwn_fast.data.reading import Reading
from pgmwn_fast.errors import UserError


def read_new_categories(
    path: Path, reading: Reading, options: FileOptions, known: Sequence[str]
) -> dict[str, list[str]]:
    """Returns each category's titles. A file with only the category column gives names alone."""
    table = open_table(path, [*reading.text_names(), *reading.label_names()], options)
    chooser = ColumnChooser(table, reading)
    text = chooser.text() if len(table.header) > len(reading.label_names()) else []
    levels = chooser.labels(text)
    records = list(table.records([*levels, *text]))
    if not records:
        raise UserError(f"{path} has no rows")
    column = LabelColumn(str(path), reading, known, chooser.platform)
    column.extend(label_cells(records, 0, len(levels)))
    labels, _ = column.resolve(["a title is optional"] * len(records))
    names = category_names(filter(None, labels))
    titles: dict[str, list[str]] = {name: [] for name in names}
    for record, label_name, index in zip(records, labels, category_indices(labels, names), strict=True):
        if label_name:
            titles[names[index]].append(join_text(record[len(levels) :]))
    return titles
