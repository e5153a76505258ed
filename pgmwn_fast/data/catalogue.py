"""Labelled titles, from a file or from lists."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress, islice
from pathlib import Path
from typing import Any

from pgmwn_fast.data.cells import cell_text, join_text
from pgmwn_fast.data.choice import describe_choice, describe_examples, warn_of_leaks
from pgmwn_fast.data.columns import ID_NAMES
from pgmwn_fast.data.formats.source import DEFAULT_OPTIONS, FileOptions
from pgmwn_fast.data.label_column import LabelColumn
from pgmwn_fast.data.labels import category_indices, category_names, category_texts
from pgmwn_fast.data.limits import MAX_CELL_CHARACTERS
from pgmwn_fast.data.reading import DEFAULT_READING, Reading
from pgmwn_fast.data.table import open_table
from pgmwn_fast.errors import UserError

__all__ = ["Catalogue", "catalogue_of", "category_indices", "category_names", "read_catalogue"]

# WooCommerce puts a comma between a product's categories, and a backslash before one inside a name.
_WOOCOMMERCE_NAMES = ("visibility in catalog", "is featured", "sold individually")
_CHUNK_ROWS = 1024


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

    def __len__(self) -> int:
        return len(self.titles)

    def category_texts(self, categories: Sequence[str]) -> list[str]:
        """What the encoder reads for each category."""
        return category_texts(categories, self.reading)

    def select(self, indices: Iterable[int]) -> "Catalogue":
        indices = list(indices)
        return replace(
            self,
            titles=[self.titles[i] for i in indices],
            labels=[self.labels[i] for i in indices],
            row_numbers=[self.row_numbers[i] for i in indices],
            rows_read=len(indices),
            ids=self.ids and [self.ids[i] for i in indices],
            groups=self.groups and [self.groups[i] for i in indices],
        )


def catalogue_of(
    titles: Sequence[str],
    labels: Sequence[Any],
    reading: Reading = DEFAULT_READING,
    groups: Sequence[Any] | None = None,
    known: Sequence[str] = (),
) -> Catalogue:
    """The catalogue that a file with these columns would give."""
    for name, cells in (("label", labels), ("group", groups)):
        if cells is not None and len(cells) != len(titles):
            raise UserError(
                f"there are {len(titles)} titles and {len(cells)} {name}s: give one {name} per title"
            )
    column, remaining = LabelColumn("the data", reading, known), iter(labels)
    while chunk := list(islice(remaining, _CHUNK_ROWS)):
        column.extend(chunk)
    texts = [join_text([title]) for title in titles]
    if max(map(len, texts), default=0) > MAX_CELL_CHARACTERS:
        raise UserError(f"a title is over the limit of {MAX_CELL_CHARACTERS:,} characters")
    return _used_rows(texts, column, [], [] if groups is None else list(map(cell_text, groups)))


def read_catalogue(
    path: Path,
    reading: Reading = DEFAULT_READING,
    options: FileOptions = DEFAULT_OPTIONS,
    known: Sequence[str] = (),
) -> Catalogue:
    """`known` are the categories of the training data, when this file is to be scored against it."""
    group_names = [[reading.group_column]] if reading.group_column else []
    table = open_table(path, [*reading.text_names(), reading.label_names(), *group_names], options)
    columns = [table.require(names, "--text-column") for names in reading.text_names()]
    columns.append(table.require(reading.label_names(), "--label-column"))
    *text_names, label_name = header = [table.header[column] for column in columns]
    if len(set(columns)) == 1:
        raise UserError(f"column {label_name!r} cannot be both the text and the label")
    reading = reading.with_columns(text_names, label_name)
    id_column = table.find(ID_NAMES)
    group_column = table.require(group_names[0], "--group-column") if group_names else None
    describe_choice(table, reading, text_names, label_name)

    is_woocommerce = table.find(_WOOCOMMERCE_NAMES) is not None and table.find(["categories"]) == columns[-1]
    labels = LabelColumn(str(path), reading, known, commas_separate=is_woocommerce)
    titles: list[str] = []
    ids: list[str] = []
    groups: list[str] = []
    extras = [
        (column, cells) for column, cells in ((id_column, ids), (group_column, groups)) if column is not None
    ]
    records, count = table.records(columns + [column for column, _ in extras]), len(text_names)
    while chunk := list(islice(records, _CHUNK_ROWS)):
        labels.extend([record[count] for record in chunk])
        if not titles:
            warn_of_leaks(table, text_names, chunk)
        # Exports that were joined end to end repeat their header.
        titles += ["" if record[: count + 1] == header else join_text(record[:count]) for record in chunk]
        for place, (_, cells) in enumerate(extras, start=count + 1):
            cells += [cell_text(record[place]) for record in chunk]
    if titles and labels.is_blank():
        raise UserError(
            f"{path} has no label in column {label_name!r}. {table.offer_columns('--label-column')}"
        )
    catalogue = _used_rows(titles, labels, ids, groups)
    describe_examples(catalogue.titles, catalogue.labels)
    return replace(catalogue, id_column=None if id_column is None else table.header[id_column])


def _used_rows(titles: list[str], column: LabelColumn, ids: list[str], groups: list[str]) -> Catalogue:
    labels, reading = column.resolve(titles)
    is_used = [bool(title and label) for title, label in zip(titles, labels, strict=True)]
    if not any(is_used):
        raise UserError(f"{column.source} has no row with both text and a label ({len(titles)} rows read)")
    return Catalogue(
        list(compress(titles, is_used)),
        list(compress(labels, is_used)),
        list(compress(range(1, len(titles) + 1), is_used)),
        rows_read=len(titles),
        ids=list(compress(ids, is_used)) or None,
        groups=list(compress(groups, is_used)) or None,
        reading=reading,
    )
