"""Decides, from a whole column, whether a comma, semicolon or bar stands between a product's categories."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cached_property
from itertools import pairwise

from pgmwn_fast.data.labels import label_key, split_levels

MARKS = "\n;|,"
"""The less often a name has one, the earlier it is here."""
# A mark, or what hides one: an HTML entity, a backslash or brackets.
_MARK = re.compile(r"&#?\w+;|\\[,;|]|\([^()]{0,60}\)|([\n;|,])")


def marks_in(cell: str, marks: Collection[str]) -> Iterator[re.Match[str]]:
    return (found for found in _MARK.finditer(cell) if found[1] and found[1] in marks)


def pieces_of(cell: str, mark: str) -> list[str]:
    if mark not in cell:
        return [cell]
    places = [-1, *(found.start() for found in marks_in(cell, mark)), len(cell)]
    return list(filter(None, (cell[start + 1 : end].strip() for start, end in pairwise(places))))


def _neighbours(pairs: Iterable[tuple[str, str]]) -> dict[str, set[str]]:
    neighbours = defaultdict(set)
    for name, neighbour in pairs:
        neighbours[name].add(neighbour)
    return neighbours


class MarkUse:
    """How the cells of a column use one mark.

    The parts of a name, and the levels of a path, follow one and the same thing wherever they occur. A listed
    category follows different ones, and also stands alone.
    """

    def __init__(
        self, cells: Mapping[str, int], mark: str, separator: str, known: Collection[str] = ()
    ) -> None:
        """`cells` have their numbers of rows, and `separator` is between levels. `known` are a model's categories."""
        self._mark, self._separator, self._cells = mark, separator, cells
        self._known = set() if any(mark in name for name in known) else set(map(label_key, known))
        rows: Counter[tuple[str, ...]] = Counter()
        for cell, count in cells.items():
            rows[tuple(map(label_key, pieces_of(cell, mark)))] += count
        self._rows = rows.total()
        self._alone = {pieces[0]: count for pieces, count in rows.items() if len(pieces) == 1}
        self._joined = {pieces: count for pieces, count in rows.items() if len(pieces) > 1}
        self._steps = {step for pieces in self._joined for step in pairwise(pieces)}
        self._before = _neighbours((second, first) for first, second in self._steps_with_ends())

    def makes_lists(self) -> bool:
        if not self._joined:
            return False
        if self._share_with(self._known) >= 0.5 or self._pieces_move():
            return True
        if self._mark == ",":
            return False
        is_in_most_rows = 2 * sum(self._joined.values()) > self._rows
        may_be_levels = is_in_most_rows and not self.joins_paths()
        return (self._share_with(self._alone) >= 0.5 and not may_be_levels) or self._joins_bare_paths()

    def is_within_name(self, first: str, second: str) -> bool:
        """Tells whether the names on the two sides of a comma only occur together, as in "Bed, Bath & Beyond"."""
        left, right = self._sides(label_key(first), label_key(second))
        before, after = self._names_around
        return (
            self._mark == "," and before.get(right) == {left} and (after.get(left) == {right} or "&" in right)
        )

    def _steps_with_ends(self) -> Iterator[tuple[str, str]]:
        """Yields each piece with the next. An empty text stands before a cell's first piece and after its last."""
        for pieces in (*self._joined, *((piece,) for piece in self._alone)) if self._joined else ():
            yield from pairwise(("", *pieces, ""))

    def _sides(self, first: str, second: str) -> tuple[str, str]:
        left, right = (split_levels(piece, self._separator) or [""] for piece in (first, second))
        return left[-1], right[0]

    @cached_property
    def _names_around(self) -> tuple[dict[str, set[str]], dict[str, set[str]]]:
        sides = {self._sides(*step) for step in self._steps_with_ends()}
        return _neighbours((right, left) for left, right in sides), _neighbours(sides)

    def _share_with(self, names: Collection[str]) -> float:
        return sum(any(piece in names for piece in pieces) for pieces in self._joined) / len(self._joined)

    def _steps_are_shared(self) -> bool:
        return 2 * sum(len(self._before[second]) > 1 for _, second in self._steps) >= len(self._steps)

    def _pieces_move(self) -> bool:
        if len(self._steps) < 3 or not self._steps_are_shared():
            return False
        # Levels move too, as in "Men, Shoes" and "Women, Shoes". But they seldom stand alone or come first.
        listed = {piece for pieces in self._joined for piece in pieces}
        rows_alone = sum(count for piece, count in self._alone.items() if piece in listed)
        also_first = sum("" in self._before[second] for _, second in self._steps)
        return rows_alone >= 0.05 * self._rows or 4 * also_first >= len(self._steps)

    def _is_path(self, piece: str) -> bool:
        return len(split_levels(piece, self._separator)) > 1

    def joins_paths(self) -> bool:
        return 2 * sum(self._is_path(pieces[0]) for pieces in self._joined) > len(self._joined)

    def _joins_bare_paths(self) -> bool:
        """Tells whether whole paths mostly follow the mark. Within a name, it would have a space on either side."""
        is_spaced = 2 * sum(f" {self._mark} " in cell for cell in self._cells) >= len(self._joined)
        later_paths = sum(any(map(self._is_path, pieces[1:])) for pieces in self._joined)
        is_tree = not (self._alone or self._steps_are_shared())
        return not (is_spaced or is_tree) and self.joins_paths() and 2 * later_paths >= len(self._joined)
