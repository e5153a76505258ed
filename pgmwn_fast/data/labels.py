"""Turns a label column's cells into categories, across spellings, paths, several paths in a cell and placeholders."""

import ast
import html
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from difflib import get_close_matches
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from pgmwn_fast.data.io.cells import join_text, unguarded
from pgmwn_fast.data.reading import Reading

# What shop software calls a product with no category.
PLACEHOLDERS = (
    *("Uncategorized", "Uncategorised", "Unkategorisiert", "Non classé", "Sin categorizar", "Sin categoría"),
    *("Sem categoria", "Senza categoria", "Geen categorie", "Bez kategorii", "Без категории"),
    *("未分類", "未分类"),
)
_ARROW = re.compile("(?:[>\u203a\u2192]|&gt;|(?<= )\u00bb(?= ))+")
_OTHER_SEPARATORS = ("::", "|", "/")
# Not an escaped comma, nor the semicolon of an HTML entity.
_BETWEEN_PATHS = re.compile(r"&#?\w+;|\\,|([,;|\n])")
_INVISIBLE = re.compile("[\0\u200b\ufeff]")
_LEVELS_TO_READ = 3


@lru_cache(maxsize=1 << 16)
def label_key(label: str) -> str:
    """Normalises a label, so that those which differ only in case, spacing, entities or Unicode form are equal."""
    plain = _ARROW.sub(" > ", _INVISIBLE.sub("", html.unescape(label)))
    return " ".join(unicodedata.normalize("NFKC", plain).casefold().split())


def category_names(labels: Iterable[str]) -> list[str]:
    """Returns one name per category, in its commonest spelling."""
    names: dict[str, str] = {}
    for label, _ in Counter(labels).most_common():
        names.setdefault(label_key(label), label)
    return [names[key] for key in sorted(names)]


def category_indices(labels: Sequence[str], names: Sequence[str]) -> np.ndarray:
    """Returns each label's index in `names`. Labels that are not there get indices from len(names) upwards."""
    index_of_key = {label_key(name): index for index, name in enumerate(names)}
    index_of = {
        label: index_of_key.setdefault(label_key(label), len(index_of_key)) for label in dict.fromkeys(labels)
    }
    return np.fromiter(map(index_of.__getitem__, labels), dtype=np.int64, count=len(labels))


def suggestion(label: str, names: Sequence[str]) -> str:
    """Returns a sentence that offers the name closest to an unknown label, or nothing."""
    key, name_of = label_key(label), {label_key(name): name for name in names}
    close = [path for path in name_of if path.endswith(f" > {key}")] or get_close_matches(key, name_of, 1)
    return f" Did you mean {name_of[close[0]]!r}?" if close else ""


def _levels(path: str, separator: str | None) -> list[str]:
    parts = _ARROW.split(path) if separator in (None, ">") else path.split(separator)
    return [part.strip() for part in parts if part.strip()]


def category_texts(categories: Sequence[str], reading: Reading) -> list[str]:
    """Words each category for the encoder: its leaf first, so that no cut loses it, then its nearest parents."""
    descriptions = {label_key(code): text for code, text in reading.descriptions.items()}
    paths = []
    for name in categories:
        text = descriptions.get(label_key(name))
        levels = _levels(text, None) if text else _levels(name, reading.category_separator)
        paths.append([level.replace("_", " ") for level in reversed(levels)] or [name])
    short = [", ".join(path[:_LEVELS_TO_READ]) for path in paths]
    uses = Counter(short)
    return [text if uses[text] == 1 else ", ".join(path) for text, path in zip(short, paths, strict=True)]


def _listed_paths(cell: str) -> list[str] | None:
    """Parses a cell that holds a list of levels, a list of paths, or objects with names. Others give None."""
    if not re.match(r"""\[\s*[\[\]{"']|\{\s*["']""", cell):
        return None
    for parse in (json.loads, ast.literal_eval):  # pandas writes a list into a CSV cell as a Python literal
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = parse(cell)
            items = value if isinstance(value, list) else [value]
            if not all(isinstance(item, list) or _ARROW.search(_level_name(item)) for item in items):
                items = [items]
            paths = (item if isinstance(item, list) else [item] for item in items)
            return [" > ".join(filter(None, map(_level_name, path))) for path in paths]
    return None


def _level_name(item: Any) -> str:
    return join_text([item.get("name", item) if isinstance(item, dict) else item])


class Label(NamedTuple):
    name: str
    """Empty if the cell gives no category."""
    paths: int
    """How many the cell has, placeholders aside."""
    has_placeholder: bool


class LabelRules:
    """Reads the cells of one label column. What a comma or a slash means follows from all of them together."""

    def __init__(
        self, cells: Iterable[str], reading: Reading, known: Sequence[str] = (), commas_separate: bool = False
    ) -> None:
        """Studies the cells, and a model's `known` categories.

        With `commas_separate`, every comma ends a path, and the file escapes a comma inside a name.
        """
        paths = [path for cell in (*cells, *known) for path in self._paths(cell, split_text=False) if path]
        self.separator = reading.category_separator or _usual_separator(paths)
        self._depth, self._commas_separate = reading.category_depth, commas_separate
        all_levels = [self._keys(path) for path in paths]
        self.has_paths = any(len(levels) > 1 for levels in all_levels)
        self._roots = {levels[0] for levels in all_levels if levels}
        self._ignored = {self._keys(label) for label in (*PLACEHOLDERS, *reading.ignored_labels)}

    def read(self, cell: str) -> Label:
        given = [path for path in self._paths(cell) if self._keys(path)]
        paths = [path for path in given if not self._is_ignored(self._keys(path))]
        name = max(paths, key=lambda path: len(self._keys(path)), default="")
        levels = _levels(name, self.separator)
        if self._depth and len(levels) > self._depth:
            is_spaced = self.separator == ">" or f" {self.separator} " in name
            joint = f" {self.separator} " if is_spaced else self.separator
            name = joint.join(levels[: self._depth])
        return Label(name, len(paths), len(paths) < len(given))

    def _is_ignored(self, keys: tuple[str, ...]) -> bool:
        return any(keys[:depth] in self._ignored for depth in range(1, len(keys) + 1))

    def _keys(self, path: str) -> tuple[str, ...]:
        return tuple(filter(None, map(label_key, _levels(path, self.separator) or [path])))

    def _paths(self, cell: str, split_text: bool = True) -> list[str]:
        cell = unguarded(cell.strip())
        listed = _listed_paths(cell)
        if listed is not None:
            return listed
        if not split_text:
            return [cell]
        marks = [mark for mark in _BETWEEN_PATHS.finditer(cell) if mark[1] and mark[1] not in self.separator]
        paths, start = [], 0
        for mark, end in zip(marks, [*(mark.start() for mark in marks[1:]), len(cell)], strict=False):
            before, piece = cell[start : mark.start()], cell[mark.end() : end]
            if self._ends_path(before, mark[1], piece, cell[mark.end() : mark.end() + 200]):
                paths.append(before)
                start = mark.end()
        return [path.replace("\\,", ",").strip() for path in (*paths, cell[start:])]

    def _ends_path(self, before: str, mark: str, piece: str, rest: str) -> bool:
        """Tells whether `mark` ends a path. A comma does only if a top-level category of this file follows it."""
        if self._commas_separate:
            return mark == ","
        if not self.has_paths:
            return False
        first, second = self._keys(before), self._keys(piece)
        if not first or not second:
            return False
        if mark in "|\n" and len(first) + len(second) > 2:
            return True
        # A root may have a comma of its own, so the rest of the cell is tried as well.
        starts_path = second[0] in self._roots or not self._roots.isdisjoint(self._keys(rest)[:1])
        return starts_path and (len(first) > 1 or len(second) > 1 or first[0] in self._roots)


def _usual_separator(paths: Sequence[str]) -> str:
    """Guesses what lies between the levels of the paths.

    A bar or a slash is often part of a name, so it counts only when most labels have one and none has an arrow.
    """
    if not any(map(_ARROW.search, paths)):
        for separator in _OTHER_SEPARATORS:
            if 2 * sum(separator in path for path in paths) > len(paths):
                return separator
    return ">"
