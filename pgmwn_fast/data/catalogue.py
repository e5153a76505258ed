"""Reads labelled titles or query-product pairs, from a file or from lists."""

import logging
import shlex
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import compress, islice
from pathlib import Path
from typing import Any

from pgmwn_fast.data.column_checks import refuse_leaks, useful_columns
from pgmwn_fast.data.columns import SPLIT_NAMES
from pgmwn_fast.data.fields import Fields
from pgmwn_fast.data.guessing import Column, sample_rows
from pgmwn_fast.data.io.cells import cell_text, join_text
from pgmwn_fast.data.io.source import DEFAULT_OPTIONS, FileOptions
from pgmwn_fast.data.label_check import check_labels
from pgmwn_fast.data.label_column import LabelColumn, label_cells
from pgmwn_fast.data.labels import category_indices, category_names
from pgmwn_fast.data.limits import MAX_CELL_CHARACTERS
from pgmwn_fast.data.messages import describe_choice, describe_examples
from pgmwn_fast.data.reading import DEFAULT_READING, Reading
from pgmwn_fast.data.relevance import in_one_spelling
from pgmwn_fast.data.texts import TextColumns, Texts
from pgmwn_fast.errors import UserError

__all__ = ["Catalogue", "catalogue_of", "category_indices", "category_names", "read_catalogue"]

_CHUNK_ROWS = 1024
_FIRST_ROWS, _MOST_UNUSED = 5000, 100  # that are compared with the labels
_PARTS = {
    "train": ("train", "training"),
    "valid": ("valid", "validation", "val", "dev"),
    "test": ("test", "testing"),
}
_COLUMNS = (
    "titles",
    "labels",
    "row_numbers",
    "ids",
    "groups",
    "queries",
    "locales",
    "parts",
    "reviewed",
    "labels_before_review",
    "fields",
)

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Catalogue:
    """The records of a file that have both text and a label."""

    titles: list[str]
    labels: list[str]
    row_numbers: list[int]
    """1 is the file's first record. Skipped records count."""
    rows_read: int
    ids: list[str] | None = None
    id_column: str | None = None
    reading: Reading = field(default_factory=Reading)
    groups: list[str] | None = None
    """The cells of `reading.group_column`."""
    queries: list[str] | None = None
    locales: list[str] | None = None
    parts: list[str] | None = None
    """From the `split` column of a file of pairs: "train", "valid" or "test"."""
    # The repr is what --resume compares, so it has the same fields in every release.
    reviewed: list[bool] | None = field(default=None, repr=False)
    """Whether a person has checked the label."""
    labels_before_review: list[str] | None = field(default=None, repr=False)
    fields: list[Fields] | None = field(default=None, repr=False)
    unlabelled: "Catalogue | None" = field(default=None, repr=False)
    """The records that have text and no label."""

    def __len__(self) -> int:
        return len(self.titles)

    @property
    def texts(self) -> Texts:
        return Texts(self.titles, self.queries, self.locales, self.fields)

    def shown(self, row: int) -> str:
        return f"{self.queries[row]} \u2192 {self.titles[row]}" if self.queries else self.titles[row]

    def labels_at(self, numbers: range) -> list[str]:
        """Returns the label of each of these row numbers, or "" for a row that was left out."""
        rows = zip(self.row_numbers, self.labels, strict=True)
        found = {number: label for number, label in rows if number in numbers}
        return [found.get(number, "") for number in numbers]

    def rows_in(self, part: str) -> list[int]:
        return [row for row, name in enumerate(self.parts or ()) if name == part]

    def part(self, name: str) -> "Catalogue":
        """Returns the rows that the `split` column marks with `name`, or all rows if it marks none so."""
        rows = self.rows_in(name)
        if len(rows) in (0, len(self)):
            return self
        logger.info("Taking the %d rows whose split is %r.", len(rows), name)
        return self.select(rows)

    def _columns(self) -> dict[str, Any]:
        """Returns those columns that this catalogue has."""
        return {name: getattr(self, name) for name in _COLUMNS if getattr(self, name)}

    def select(self, indices: Iterable[int]) -> "Catalogue":
        indices = list(indices)
        columns: dict[str, Any] = {
            name: [cells[i] for i in indices] for name, cells in self._columns().items()
        }
        return replace(self, rows_read=len(indices), unlabelled=None, **columns)

    def labelled(self, source: str) -> "Catalogue":
        """Moves the rows whose label is empty to `unlabelled`."""
        if not any(self.labels):
            raise UserError(f"{source} has no row with both text and a label ({self.rows_read} rows read)")
        if all(self.labels):
            return self
        return replace(
            self.select(compress(range(len(self)), self.labels)),
            rows_read=self.rows_read,
            unlabelled=self.select(row for row, label in enumerate(self.labels) if not label),
        )

    def every_row(self) -> "Catalogue":
        """Undoes `labelled`."""
        if self.unlabelled is None:
            return self
        columns = {name: cells + getattr(self.unlabelled, name) for name, cells in self._columns().items()}
        joined = replace(self, **columns)
        in_order = joined.select(sorted(range(len(joined)), key=joined.row_numbers.__getitem__))
        return replace(in_order, rows_read=self.rows_read)


def catalogue_of(
    titles: Sequence[str] | Texts,
    labels: Sequence[Any],
    reading: Reading = DEFAULT_READING,
    groups: Sequence[Any] | None = None,
    known: Sequence[str] = (),
) -> Catalogue:
    """Builds the catalogue that a file with these columns would give."""
    for name, cells in (("label", labels), ("group", groups)):
        if cells is not None and len(cells) != len(titles):
            raise UserError(
                f"there are {len(titles)} titles and {len(cells)} {name}s: give one {name} per title"
            )
    column, remaining = LabelColumn("the data", reading, known), iter(labels)
    while chunk := list(islice(remaining, _CHUNK_ROWS)):
        column.extend(chunk)
    given = titles if isinstance(titles, Texts) else Texts(titles)
    texts = [join_text([title]) for title in given.titles]
    if max(map(len, texts), default=0) > MAX_CELL_CHARACTERS:
        raise UserError(f"a title is over the limit of {MAX_CELL_CHARACTERS:,} characters")
    columns: dict[str, Any] = {"queries": given.queries, "locales": given.locales, "fields": given.fields}
    columns["groups"] = None if groups is None else list(map(cell_text, groups))
    rows = _titled_rows(texts, column, {name: cells for name, cells in columns.items() if cells})
    if reading.has_queries:
        rows = replace(rows, labels=in_one_spelling(rows.labels, known))
    return rows.labelled(column.source)


def read_catalogue(
    path: Path,
    reading: Reading = DEFAULT_READING,
    options: FileOptions = DEFAULT_OPTIONS,
    known: Sequence[str] = (),
) -> Catalogue:
    """Reads a labelled file. `known` are the training data's categories, if the file is to be scored against it."""
    group_names = [[reading.group_column]] if reading.group_column else []
    source = TextColumns.of(path, reading, options, [*reading.label_names(), *group_names])
    table, text_names, chooser = source.table, source.names, source.chooser
    if not (known or reading.has_queries) and table.find(["query"]) not in (None, *source.text):
        logger.warning("%s has a column of queries. To learn their relevance, add --task relevance.", path)
    label_columns = chooser.labels(source.text)
    label_names = [table.header[column] for column in label_columns]
    if set(source.text) == set(label_columns):
        raise UserError(f"column {label_names[0]!r} cannot be both the text and the label")
    reading = reading.with_columns(text_names, label_names)
    id_column = chooser.id()
    found = {
        "ids": id_column,
        "groups": table.require(group_names[0], "--group-column") if group_names else None,
        "parts": table.find(SPLIT_NAMES) if reading.has_queries else None,
    }
    extras = {name: column for name, column in found.items() if column is not None}
    describe_choice(table, reading, text_names, label_names, chooser.platform)

    labels = LabelColumn(str(path), reading, known, chooser.platform)
    titles, cells = _read_rows(source, label_columns, extras, labels)
    if titles and labels.is_blank():
        raise UserError(
            f"{path} has no label in column {label_names[0]!r}. {table.offer_columns('--label-column')}"
        )
    catalogue = replace(
        _titled_rows(titles, labels, cells), id_column=None if id_column is None else table.header[id_column]
    )
    if reading.has_queries:
        parts = catalogue.parts and _parts_named(catalogue.parts, catalogue.labels, path)
        catalogue = replace(catalogue, labels=in_one_spelling(catalogue.labels, known), parts=parts)
    if not known:
        _check_columns(source, catalogue, [*label_columns, *extras.values()])
    catalogue = catalogue.labelled(str(path))
    if not reading.has_queries:
        check_labels(str(path), catalogue.labels, catalogue.reading, known)
    describe_examples(catalogue.titles, catalogue.labels, catalogue.queries)
    return catalogue


def _check_columns(source: TextColumns, data: Catalogue, others_in_use: list[int]) -> None:
    """Refuses text columns that repeat the label, and names the unused ones that look useful."""
    table, separator = source.table, data.reading.category_separator

    def sample(indices: list[int], among_first: int | None) -> tuple[list[Column], list[str]]:
        numbers, columns = sample_rows(table, indices, among_first)
        return columns, data.labels_at(numbers)

    # Only a column beside the title can be a code for the label, which takes rows of many categories to see.
    among_first = None if data.fields else _FIRST_ROWS
    refuse_leaks(str(table.path), *sample(source.text, among_first), separator)
    unused = sorted(set(range(len(table.header))) - {*source.columns, *others_in_use})[:_MOST_UNUSED]
    if data.queries or not unused:
        return
    with suppress(UserError):  # a fault in a column that is not used must not stop the run
        useful = useful_columns(*sample(unused, _FIRST_ROWS), separator)
        if useful:
            message = "  These columns look useful too: %s. If new products have them, give --text-column %s"
            logger.info(message, ", ".join(map(repr, useful)), shlex.join([*source.names, *useful]))


def _read_rows(
    source: TextColumns, label_columns: list[int], extras: dict[str, int], labels: LabelColumn
) -> tuple[list[str], dict[str, list[Any]]]:
    """Fills `labels`, and returns the titles, and the further columns by name."""
    titles: list[str] = []
    cells: defaultdict[str, list[Any]] = defaultdict(list)
    columns, count = [*source.columns, *label_columns], len(source.columns)
    records = source.table.records([*columns, *extras.values()])
    header = [source.table.header[column] for column in columns]
    while chunk := list(islice(records, _CHUNK_ROWS)):
        labels.extend(label_cells(chunk, count, len(label_columns)))
        texts = source.read(chunk)
        # Exports that were joined end to end repeat their header.
        titles += [
            "" if record[0] == header[0] and record[: len(header)] == header else title
            for record, title in zip(chunk, texts.titles, strict=True)
        ]
        cells["queries"] += texts.queries or []
        cells["locales"] += texts.locales or []
        cells["fields"] += texts.fields or []
        for place, name in enumerate(extras, start=len(columns)):
            cells[name] += [cell_text(record[place]) for record in chunk]
    return titles, cells


def _parts_named(cells: list[str], labels: list[str], path: Path) -> list[str]:
    part_of = {name: part for part, names in _PARTS.items() for name in names}
    try:
        names = (cell.strip().casefold() for cell in cells)
        return [
            part_of[name] if label else part_of.get(name, "train")
            for name, label in zip(names, labels, strict=True)
        ]
    except KeyError as error:
        raise UserError(f"{path}: the column 'split' takes {', '.join(_PARTS)}, and has {error}") from None


def _titled_rows(titles: list[str], column: LabelColumn, cells: Mapping[str, Sequence[Any]]) -> Catalogue:
    """Builds a catalogue of the rows that have a title, with the further columns in `cells`."""
    labels, reading = column.resolve(titles)
    used: dict[str, Any] = {name: list(compress(values, titles)) or None for name, values in cells.items()}
    return Catalogue(
        list(compress(titles, titles)),
        list(compress(labels, titles)),
        list(compress(range(1, len(titles) + 1), titles)),
        rows_read=len(titles),
        reading=reading,
        **used,
    )
