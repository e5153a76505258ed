"""Turns the cells of a label column into categories, by rules that follow from the whole column."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from pgmwn_fast.data.label_cells import is_gap, is_sentence, listed_paths, plain_cell
from pgmwn_fast.data.label_lists import MARKS, MarkUse, marks_in, pieces_of
from pgmwn_fast.data.labels import ARROW, PLACEHOLDERS, label_key, split_levels
from pgmwn_fast.data.platforms import Platform
from pgmwn_fast.data.reading import Reading

_CHARACTERS_AROUND_MARK = 300
_ROWS_OF_A_REAL_LEVEL = 10
_FEWEST_ROWS_FOR_CATCH_ALL = 20
_BULLET = re.compile(r"\d%|^Imported$|^Made in ")

Keys = tuple[str, ...]


class Label(NamedTuple):
    name: str
    """Empty if the cell gives no category."""
    paths: int
    """How many the cell has, placeholders aside."""
    has_placeholder: bool
    has_sales_text: bool


class LabelRules:
    """Studies a column's cells and a model's `known` categories, and gives each cell its `labels` entry."""

    def __init__(
        self,
        cells: Iterable[str],
        reading: Reading,
        known: Sequence[str] = (),
        platform: Platform | None = None,
    ) -> None:
        rows = Counter(cells)
        listed = {cell: listed_paths(cell) for cell in rows}
        text_of = {cell: plain_cell(cell) for cell, paths in listed.items() if paths is None}
        texts: Counter[str] = Counter()
        for cell, text in text_of.items():
            texts[text] += rows[cell]
        unsplit = list(
            filter(None, [*texts, *known, *(path for paths in listed.values() for path in paths or ())])
        )
        self.separator = reading.category_separator or _usual_separator(unsplit, texts, reading, platform)
        self._depth, self._keys = reading.category_depth, cache(self._keys_of)
        self.has_paths = any(len(self._keys(path)) > 1 for path in unsplit)
        self._roots = {self._keys(path)[0] for path in unsplit if self._keys(path)}
        self._ignored = {self._keys(label) for label in (*PLACEHOLDERS, *reading.ignored_labels)}
        self._trusted = {self._keys(label) for label in (*known, *reading.descriptions)}

        split = self._split_texts(texts, known, platform.between_paths if platform else "")
        paths_of = {cell: split[text_of[cell]] if paths is None else paths for cell, paths in listed.items()}
        self._rows_with: Counter[Keys] = Counter()
        self._rows_listing: Counter[Keys] = Counter()  # beside other paths
        for cell, paths in paths_of.items():
            for keys in set(map(self._keys, paths)):
                self._rows_with[keys] += rows[cell]
                self._rows_listing[keys] += rows[cell] * (len(paths) > 1)
        self._labelled_rows = sum(rows[cell] for cell, paths in paths_of.items() if any(paths))
        # Among two or three labels, "none" is more likely an answer than a gap.
        self._has_gaps = sum(not is_gap(" ".join(keys)) for keys in self._rows_with if keys) >= 2
        sales_rows = sum(count for keys, count in self._rows_with.items() if any(map(is_sentence, keys[1:])))
        self._has_bullets = 20 * sales_rows >= self._labelled_rows
        self.labels = self._in_one_spelling(
            {cell: self._label(paths) for cell, paths in paths_of.items()}, rows, known
        )

    def cut(self, path: str, depth: int) -> str:
        levels = split_levels(path, self.separator)
        if len(levels) <= depth:
            return path
        is_spaced = self.separator == ">" or f" {self.separator} " in path
        return (f" {self.separator} " if is_spaced else self.separator).join(levels[:depth])

    def is_known(self, path: str) -> bool:
        return self._keys(path) in self._trusted

    def _keys_of(self, path: str) -> Keys:
        return tuple(filter(None, map(label_key, split_levels(path, self.separator) or [path])))

    def _split_texts(self, texts: Counter[str], known: Sequence[str], always: str) -> dict[str, list[str]]:
        """Splits each text into its paths, one mark after another."""
        paths_of = {text: [text] for text in texts}
        for mark in MARKS:
            if mark in self.separator or not any(mark in text for text in texts):
                continue
            rows: Counter[str] = Counter()
            for text, paths in paths_of.items():
                rows.update(dict.fromkeys(paths, texts[text]))
            use = MarkUse(rows, mark, self.separator, known)
            makes_lists = mark == always or (not always and use.makes_lists())
            pieces = {}
            for path in rows:
                if mark not in path or self.is_known(path):
                    pieces[path] = [path]
                elif makes_lists:
                    pieces[path] = self._split_list(path, mark, None if mark == always else use)
                else:
                    pieces[path] = [path] if mark == "," and always else self._split_before_roots(path, mark)
            paths_of = {
                text: [piece for path in paths for piece in pieces[path]] for text, paths in paths_of.items()
            }
        return {text: [path.replace("\\,", ",") for path in paths] for text, paths in paths_of.items()}

    @staticmethod
    def _split_list(text: str, mark: str, use: MarkUse | None) -> list[str]:
        paths: list[str] = []
        pieces = pieces_of(text, mark)
        for before, piece in zip(["", *pieces], pieces, strict=False):
            if use and paths and use.is_within_name(before, piece):
                paths[-1] += f"{mark} {piece}" if f"{mark} " in text else mark + piece
            else:
                paths.append(piece)
        return paths

    def _split_before_roots(self, text: str, mark: str) -> list[str]:
        """Splits only where a top-level category of this column follows the mark."""
        if not self.has_paths:
            return [text]
        places = [found.start() for found in marks_in(text, mark)]
        paths, start = [], 0
        for place, end in zip(places, [*places[1:], len(text)], strict=False):
            before = text[start : min(place, start + _CHARACTERS_AROUND_MARK)]
            if self._starts_path(
                before, text[place + 1 : end], text[place + 1 : place + _CHARACTERS_AROUND_MARK]
            ):
                paths.append(text[start:place].strip())
                start = place + 1
        return [*paths, text[start:].strip()]

    def _starts_path(self, before: str, piece: str, rest: str) -> bool:
        first, second = self._keys_of(before), self._keys_of(piece)
        if not first or not second:
            return False
        if before.strip().startswith(self.separator) and piece.strip().startswith(self.separator):
            return True  # as in "/pans, /offers"
        # A root may have a comma of its own, so the rest of the cell is tried as well.
        is_root = second[0] in self._roots or second[0] == first[0] or self._keys_of(rest)[0] in self._roots
        return is_root and (len(first) > 1 or len(second) > 1 or first[0] in self._roots or first == second)

    def _label(self, paths: list[str]) -> Label:
        given = [path for path in paths if self._keys(path)]
        ends = [self._end(path) for path in given]
        kept = [self.cut(path, depth) for path, (depth, _) in zip(given, ends, strict=True) if depth]
        name = max(kept, key=lambda path: (not self._is_catch_all(path), len(self._keys(path))), default="")
        name = self.cut(name, self._depth) if self._depth else name
        return Label(name, len(kept), len(kept) < len(given), any(is_sales for _, is_sales in ends))

    def _end(self, path: str) -> tuple[int, bool]:
        """Returns how many of a path's levels name a category, and whether sales text ends it there."""
        keys, levels = self._keys(path), split_levels(path, self.separator) or [path]
        if any(keys[:depth] in self._ignored for depth in range(1, len(keys) + 1)):
            return 0, False
        if self.is_known(path):
            return len(levels), False
        if self._has_gaps and is_gap(path):  # before it is split, for the sake of "n/a"
            return 0, False
        for depth, level in enumerate(levels):
            if self._has_gaps and is_gap(level):
                return depth, False
            # A taxonomy may word its levels at length. Those have no full stop, and many products.
            is_wordy_name = level[-1:].isalnum() and self._rows_with[keys] >= _ROWS_OF_A_REAL_LEVEL
            is_sales = (is_sentence(level) and not is_wordy_name) or (
                self._has_bullets and _BULLET.search(level)
            )
            if depth and is_sales:
                return depth, True
        return len(levels), False

    def _is_catch_all(self, path: str) -> bool:
        """Tells whether nearly every product lists this category beside others, as with "All products"."""
        rows = self._labelled_rows
        return rows >= _FEWEST_ROWS_FOR_CATCH_ALL and self._rows_listing[self._keys(path)] > 0.8 * rows

    def _in_one_spelling(
        self, labels: dict[str, Label], rows: Counter[str], known: Sequence[str]
    ) -> dict[str, Label]:
        """Spells alike the paths that have the same levels, and that `label_key` would still tell apart."""
        usual: dict[Keys, str] = {}
        for name in (*known, *(labels[cell].name for cell, _ in rows.most_common())):
            usual.setdefault(self._keys(name), name)
        for cell, label in labels.items():
            name = usual[self._keys(label.name)]
            if label_key(name) != label_key(label.name) and label.name not in known:
                labels[cell] = label._replace(name=name)
        return labels


def _usual_separator(
    paths: Sequence[str], texts: Mapping[str, int], reading: Reading, platform: Platform | None
) -> str:
    """Guesses what lies between the levels of the paths.

    A bar or a slash is often part of a name, so it counts only when most labels have one and none has an arrow.
    """
    if any(map(ARROW.search, paths)):
        return ">"
    if platform and platform.between_levels:
        return platform.between_levels
    usual = [mark for mark in ("::", "|", "/") if 2 * sum(mark in path for path in paths) > len(paths)]
    if "|" in usual:
        bars = MarkUse(texts, "|", "/")
        # Whoever gives a depth has paths in mind, if only between the bars.
        if bars.makes_lists() and (bars.joins_paths() or not reading.category_depth):
            usual.remove("|")
    return usual[0] if usual else ">"
