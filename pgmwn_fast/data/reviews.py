"""Reads the categories that a person filled into an audit file, or into a list of their own."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from pgmwn_fast.data.columns import ID_NAMES, LABEL_NAMES, REVIEWED_NAMES, TEXT_NAMES
from pgmwn_fast.data.io.cells import cell_text, unguarded
from pgmwn_fast.data.io.table import open_table
from pgmwn_fast.data.labels import PLACEHOLDERS
from pgmwn_fast.errors import UserError


class Review(NamedTuple):
    """The cells of one reviewed record. Those of a missing column are empty."""

    location: str
    category: str
    id: str
    row: str
    title: str
    query: str
    weight: str
    suspicion: str
    old_category: str

    @property
    def content(self) -> tuple[str, ...]:
        return self.category, self.title, self.query, self.row


def read_reviews(
    path: Path, id_column: str | None = None, text_columns: Sequence[str] = ()
) -> Iterator[Review]:
    """Yields the records that have a category filled in. The columns are those of the reviewed catalogue."""
    ids = [id_column, "id"] if id_column else ID_NAMES
    others = [ids, ["row"], ["title", *text_columns, *TEXT_NAMES], ["query"], ["weight"], ["suspicion"]]
    table = open_table(path, [(*REVIEWED_NAMES, *LABEL_NAMES), *others], every_column=True)
    # In an audit, `category` is the label in doubt.
    is_audit = table.find(["suspicion", "suggested category"]) is not None
    names = REVIEWED_NAMES if is_audit else (*REVIEWED_NAMES, *LABEL_NAMES)
    if table.find(names) is None:
        raise UserError(f"{path} has no column 'reviewed_category'. Its header has {table.header[:20]}")
    old_category = table.find(["category"]) if is_audit else None
    columns = [table.require(names, "--corrections"), *map(table.find, others), old_category]
    for number, record in enumerate(table.records(), start=1):
        if cell_text(record[columns[0] or 0]).strip():
            cells = ("" if column is None else cell_text(record[column]).strip() for column in columns)
            yield Review(f"{path}, row {number}", *map(unguarded, cells))


def typed_reviews(path: Path) -> list[Review]:
    """Returns the reviews in a run's file that the run did not fill in itself.

    Raises `UserError` if no run wrote the file, or if columns were added to it.
    """
    header = open_table(path, [REVIEWED_NAMES], every_column=True).header
    if header[-1] == "suggested_category":  # format 1 has no column for reviews
        return []
    if header[-1] != REVIEWED_NAMES[0]:
        raise UserError(f"{path} does not end with the column {REVIEWED_NAMES[0]!r}")
    return [review for review in read_reviews(path) if not _is_filled_in_by_run(review)]


def _is_filled_in_by_run(review: Review) -> bool:
    if not review.old_category:
        return review.category == PLACEHOLDERS[0]
    return (review.category, review.weight, review.suspicion) == (review.old_category, "1", "0")
