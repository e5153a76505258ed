"""Finds the title and the category among columns with unknown names, from their values and from words in the names."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, pairwise
from typing import Any

from pgmwn_fast.data import hints
from pgmwn_fast.data.io.cells import cell_text
from pgmwn_fast.data.io.table import Table

_SAMPLE_ROWS, _SAMPLE_CELLS, _CELL_CHARACTERS = 2000, 200_000, 400
_FEWEST_ROWS, _FEWEST_PAIRS = 3, 100
SPARSE_SHARE = 0.2
_WORD = re.compile(
    r"[\u3040-\ud7af]{2}|[^\W\d\u3040-\ud7af]{3,}"
)  # two characters where no space parts words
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


def sample_rows(
    table: Table, indices: Sequence[int], among_first: int | None = None
) -> tuple[range, list[Column]]:
    """Draws rows that are spread over the whole file, which may be sorted by category.

    Returns their numbers, from 1, and those of the columns `indices` that are filled.
    """
    limit, step = min(_SAMPLE_ROWS, _SAMPLE_CELLS // len(indices)), 1
    rows: list[Sequence[str]] = []
    for number, record in enumerate(islice(table.records(indices), among_first)):
        if number % step == 0:
            rows.append(sampled_cells(record))
            if len(rows) == 2 * limit:
                rows, step = rows[::2], 2 * step
    columns = (
        Column(index, table.header[index], cells)
        for index, cells in zip(indices, zip(*rows, strict=True), strict=False)
    )
    return range(1, len(rows) * step + 1, step), [column for column in columns if column.values]


def sampled_cells(cells: Iterable[Any]) -> list[str]:
    return [cell_text(cell)[:_CELL_CHARACTERS].strip() for cell in cells]


def _best(ranks: dict[int, int | None], columns: Sequence[Column]) -> list[Column]:
    """Returns the columns of the lowest rank. Those that are nearly empty beside another do not compete."""
    columns = [column for column in columns if ranks[column.index] is not None]
    most_rows = max((column.values.total() for column in columns), default=0)
    columns = [column for column in columns if column.values.total() > SPARSE_SHARE * most_rows]
    best = min((ranks[column.index] or 0 for column in columns), default=None)
    return [column for column in columns if ranks[column.index] == best]


def likely_titles(columns: Sequence[Column], taken: Collection[int] = ()) -> list[Column]:
    """Returns the columns that are the likeliest to hold titles. More than one means that the file does not tell."""

    def rank(column: Column) -> int | None:
        name = column.name
        if column.index in taken or column.values.total() < _FEWEST_ROWS or not column.has_words:
            return None
        if any(hint.is_in(name) for hint in (hints.OTHER, hints.SOURCE, hints.CATEGORY)):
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

    def rank(column: Column) -> int | None:
        name = column.name
        if (
            column.index in text
            or len(column.values) < 2
            or column.mostly(_NO_CATEGORY)
            or hints.OTHER.is_in(name)
        ):
            return None
        if hints.CATEGORY.is_in(name):
            is_named_code = hints.CODE.is_in(name)
            if column.has_words:
                return 1 if is_named_code else 0
            return 3 if is_named_code or column.mostly(_CODE) else None
        is_filled = column.values.total() >= SPARSE_SHARE * sum(map(bool, titles))
        if not (is_filled and column.variety <= 0.7 and column.has_words) or hints.SOURCE.is_in(name):
            return None
        if hints.GROUP.is_in(name):
            return 2 if follows_texts(column, titles) is not False else None
        if needs_hint or any(hint.is_in(name) for hint in (hints.CODE, hints.TITLE, hints.DESCRIPTION)):
            return None
        is_likely = column.variety <= 0.5 and 3 <= column.length <= 150 and not _starts_titles(column, titles)
        return 4 if is_likely and follows_texts(column, titles) is not False else None

    best = _best({column.index: rank(column) for column in columns}, columns)
    return sorted(best, key=lambda column: len(column.values))


def _starts_titles(column: Column, titles: Sequence[str]) -> bool:
    """Tells whether most titles start with the column's value, as they do with a brand."""
    pairs = zip(titles, column.cells, strict=False)
    starts = sum(title.casefold().startswith(cell.casefold()) for title, cell in pairs if cell)
    return starts > 0.7 * column.values.total()


def follows_texts(column: Column, texts: Sequence[str]) -> bool | None:
    """Tells whether texts that share a word share the column's value more often than by chance. None if too few do."""
    last_value: dict[str, str] = {}
    agreements = []
    for text, cell in zip(texts, column.cells, strict=False):
        for word in set(_WORD.findall(text.casefold())) if cell else ():
            if word in last_value:
                agreements.append(last_value[word] == cell)
            last_value[word] = cell
    if len(agreements) < _FEWEST_PAIRS:
        return None
    total = column.values.total()
    chance = sum((count / total) ** 2 for count in column.values.values())
    return sum(agreements) / len(agreements) > chance + 0.1 * (1 - chance)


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
