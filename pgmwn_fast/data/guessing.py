"""Finds the title and the category among columns with unknown names, from their values and from words in the names."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from pgmwn_fast.data import hints
from pgmwn_fast.data.io.cells import cell_text
from pgmwn_fast.data.io.table import Table

_SAMPLE_ROWS, _SAMPLE_CELLS, _CELL_CHARACTERS = 2000, 200_000, 400
_FEWEST_ROWS = 3
_NUMBER = re.compile(
    r"(?:[A-Z]{3} |\w{1,2}\$|Rs\.? ?)?[\W\d_]*\d[\W\d_]*(?:[^\W\d]{1,4}\.?)?|\d{4}-\d\d-\d\d.*"
)
_ADDRESS = re.compile(r"\W*(?:https?:|www\.|//)|\S+\.(?:jpe?g|png|webp|gif|html?)$|\S+@\S+$", re.IGNORECASE)
_CODE = re.compile(r"[\w./#-]*\d[\w./#-]*|[a-z]+(?:[-_][a-z]+){2,}", re.ASCII)
# Answers, states, and the kinds of record that platforms export under "Type".
_NO_CATEGORY = re.compile(
    r"yes|no|y|n|true|false|ja|nein|oui|non|s[ií]m?|n[aã]o|да|нет|evet|hay.r|(in|out.?of).?stock|(in)?active|draft|new|used"
    r"|simple|variable|variation|variant|configurable|grouped|bundle|virtual|downloadable|physical|digital|service"
    r"|product|image|sku|rule|p|d",
    re.IGNORECASE,
)


def is_code(cell: str) -> bool:
    return bool(_CODE.fullmatch(cell))


def is_no_category(cell: str) -> bool:
    return bool(_NO_CATEGORY.fullmatch(cell.partition(",")[0]))


@dataclass(frozen=True)
class Column:
    index: int
    name: str
    cells: Sequence[str]

    @cached_property
    def values(self) -> Counter[str]:
        return Counter(filter(None, self.cells))

    @property
    def variety(self) -> float:
        """1 if no value repeats."""
        return len(self.values) / self.values.total()

    @property
    def length(self) -> float:
        """The mean length of a value, in which a Chinese, Japanese or Korean character counts three times."""
        return sum(len(value) + 2 * sum(sign >= "\u3040" for sign in value) for value in self.values) / len(
            self.values
        )

    def mostly(self, pattern: re.Pattern[str]) -> bool:
        return (
            2 * sum(count for value, count in self.values.items() if pattern.fullmatch(value))
            > self.values.total()
        )

    @cached_property
    def has_words(self) -> bool:
        addresses = sum(bool(_ADDRESS.match(value)) for value in self.values)
        return 2 * addresses < len(self.values) and not (self.mostly(_NUMBER) or self.mostly(_CODE))


def sample_columns(table: Table) -> list[Column]:
    """Returns the filled columns, from rows spread over the whole file, which may be sorted by category."""
    limit, step = min(_SAMPLE_ROWS, _SAMPLE_CELLS // len(table.header)), 1
    rows: list[list[str]] = []
    for number, record in enumerate(table.records()):
        if number % step == 0:
            rows.append([cell_text(cell)[:_CELL_CHARACTERS].strip() for cell in record])
            if len(rows) == 2 * limit:
                rows, step = rows[::2], 2 * step
    columns = (
        Column(index, table.header[index], cells) for index, cells in enumerate(zip(*rows, strict=True))
    )
    return [column for column in columns if column.values]


def _best(ranks: dict[int, int | None], columns: Sequence[Column]) -> list[Column]:
    best = min((rank for rank in ranks.values() if rank is not None), default=-1)
    return [column for column in columns if ranks[column.index] == best]


def likely_titles(columns: Sequence[Column], taken: Collection[int] = ()) -> list[Column]:
    """Returns the columns that are the likeliest to hold titles. More than one means that the file does not tell."""

    def rank(column: Column) -> int | None:
        name = column.name
        if column.index in taken or column.values.total() < _FEWEST_ROWS or not column.has_words:
            return None
        if any(hint.is_in(name) for hint in (hints.OTHER, hints.CATEGORY)):
            return None
        if hints.TITLE.is_in(name) and not hints.GROUP.is_in(name):
            return 0
        if column.variety < 0.5 or hints.CODE.is_in(name) or hints.GROUP.is_in(name):
            return None
        if hints.PRODUCT.is_in(name) and not hints.DESCRIPTION.is_in(name):
            return 1
        if column.length > 150:
            return 3
        return 2 if column.length >= 10 else None

    return _best({column.index: rank(column) for column in columns}, columns)


def likely_labels(columns: Sequence[Column], text: Sequence[int], needs_hint: bool) -> list[Column]:
    """Returns the columns that are the likeliest to hold categories, broadest first."""
    titles = next((column.cells for column in columns if column.index in text), ())

    def is_brand(column: Column) -> bool:
        pairs = zip(titles, column.cells, strict=False)
        starts = sum(title.casefold().startswith(cell.casefold()) for title, cell in pairs if cell)
        return starts > 0.7 * column.values.total()

    def rank(column: Column) -> int | None:
        name = column.name
        if column.index in text or len(column.values) < 2 or column.mostly(_NO_CATEGORY):
            return None
        if hints.CATEGORY.is_in(name):
            if column.has_words:
                return 1 if hints.OTHER.is_in(name) or hints.CODE.is_in(name) else 0
            return (
                3
                if hints.CODE.is_in(name) or (column.mostly(_CODE) and not hints.OTHER.is_in(name))
                else None
            )
        if column.variety > 0.7 or not column.has_words or hints.OTHER.is_in(name):
            return None
        if hints.GROUP.is_in(name):
            return 2
        is_named_otherwise = any(hint.is_in(name) for hint in (hints.CODE, hints.TITLE, hints.DESCRIPTION))
        is_filled = 2 * column.values.total() >= sum(map(bool, titles))
        is_likely = is_filled and column.variety <= 0.5 and 3 <= column.length <= 150
        return 4 if is_likely and not (needs_hint or is_named_otherwise or is_brand(column)) else None

    best = _best({column.index: rank(column) for column in columns}, columns)
    return sorted(best, key=lambda column: len(column.values))


def nest(columns: Sequence[Column]) -> bool:
    """Tells whether each column divides the one before it, as the levels of a path do."""

    def divides(child: Column, parent: Column) -> bool:
        pairs = {(below, above) for below, above in zip(child.cells, parent.cells, strict=True) if below}
        return len(pairs) <= 1.3 * len(child.values)

    return all(divides(child, parent) for parent, child in pairwise(columns))


def numbered_levels(columns: Sequence[Column]) -> list[Column]:
    """Returns the columns in order if they are named like `Category 1` and `Category 2` and nest, or else none."""
    ordered = sorted(columns, key=lambda column: column.name)
    has_one_name = len({re.sub(r"\d", "", column.name) for column in columns}) == 1
    return ordered if has_one_name and nest(ordered) else []


def header_is_a_row(columns: Sequence[Column]) -> bool:
    """Tells whether a header of unknown names is more likely the first product."""
    if any(column.name.strip() in column.values and len(column.values) > 1 for column in columns):
        return True
    if all(column.name == str(column.index) for column in columns):  # as pandas names them
        return False
    unlike_words = [column for column in columns if not column.has_words and column.name.strip()]
    if unlike_words:
        as_values = (Column(column.index, "", [column.name.strip()]) for column in unlike_words)
        return 2 * sum(not column.has_words for column in as_values) > len(unlike_words)
    known_words = (hints.TITLE, hints.PRODUCT, hints.DESCRIPTION, hints.CATEGORY)
    is_short = [len(column.name.split()) <= 3 for column in columns]
    if len(columns) == 1:
        return not (is_short[0] and any(hint.is_in(columns[0].name) for hint in known_words))
    has_known_word = any(hint.is_in(column.name) for column in columns for hint in known_words)
    return not (all(is_short) and has_known_word) and any(" " in column.name.strip() for column in columns)
