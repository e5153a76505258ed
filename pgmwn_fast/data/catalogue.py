"""Labelled titles, and the categories that they name."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from pgmwn_fast.data.reading import DEFAULT_READING, Reading
from pgmwn_fast.data.table import ID_NAMES, LABEL_NAMES, join_text, open_table
from pgmwn_fast.errors import UserError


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
    reading: Reading = field(default_factory=lambda: Reading(("title",), "category"))

    def __len__(self) -> int:
        return len(self.titles)

    def category_texts(self, categories: Sequence[str]) -> list[str]:
        """What the encoder reads for each category."""
        return list(categories)

    def select(self, indices: Iterable[int]) -> "Catalogue":
        indices = list(indices)
        return replace(
            self,
            titles=[self.titles[i] for i in indices],
            labels=[self.labels[i] for i in indices],
            row_numbers=[self.row_numbers[i] for i in indices],
            rows_read=len(indices),
            ids=self.ids and [self.ids[i] for i in indices],
        )


def read_catalogue(
    path: Path, text_columns: Sequence[str] = (), label_column: str | None = None
) -> Catalogue:
    with open_table(path, text_columns) as table:
        text_indices = table.text_columns(text_columns)
        label_index = table.require(label_column, LABEL_NAMES, "--label-column")
        if label_index in text_indices:
            raise UserError(f"column {table.header[label_index]!r} cannot be both the text and the label")
        id_index = table.find(ID_NAMES)
        titles, labels, row_numbers, ids = [], [], [], []
        number = 0
        for number, record in enumerate(table.records, start=1):
            title, label = join_text(record, text_indices), record[label_index].strip()
            if title and label:
                titles.append(title)
                labels.append(label)
                row_numbers.append(number)
                if id_index is not None:
                    ids.append(record[id_index])
    if not titles:
        raise UserError(f"{path} has no row with both text and a label ({number} rows read)")
    return Catalogue(
        titles,
        labels,
        row_numbers,
        rows_read=number,
        ids=None if id_index is None else ids,
        id_column=None if id_index is None else table.header[id_index],
        reading=Reading(tuple(table.header[index] for index in text_indices), table.header[label_index]),
    )


def catalogue_of(
    titles: Sequence[str], labels: Sequence[str], reading: Reading = DEFAULT_READING
) -> Catalogue:
    """The catalogue that a file with these two columns would give."""
    if len(titles) != len(labels):
        raise UserError(f"there are {len(titles)} titles and {len(labels)} labels: give one label per title")
    rows = [(title.strip(), label.strip()) for title, label in zip(titles, labels, strict=True)]
    used = [index for index, row in enumerate(rows) if all(row)]
    if not used:
        raise UserError(f"the data has no row with both text and a label ({len(rows)} rows read)")
    return Catalogue(
        [rows[index][0] for index in used],
        [rows[index][1] for index in used],
        [index + 1 for index in used],
        rows_read=len(rows),
        reading=reading,
    )


def _label_key(label: str) -> str:
    """Labels that differ only in case, spacing or Unicode form are one category."""
    return " ".join(unicodedata.normalize("NFKC", label).casefold().split())


def category_names(labels: Iterable[str]) -> list[str]:
    """One name per category, in its commonest spelling."""
    names: dict[str, str] = {}
    for label, _ in Counter(labels).most_common():
        names.setdefault(_label_key(label), label)
    return [names[key] for key in sorted(names)]


def category_indices(labels: Sequence[str], names: Sequence[str]) -> np.ndarray:
    """Each label's index in `names`. Labels that are not there get indices from len(names) upwards."""
    index_of_key = {_label_key(name): index for index, name in enumerate(names)}
    index_of = {
        label: index_of_key.setdefault(_label_key(label), len(index_of_key))
        for label in dict.fromkeys(labels)
    }
    return np.array([index_of[label] for label in labels], dtype=np.int64)
