"""Tells which labels are one category, however they are spelt, and what the levels of a path are."""

import html
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from functools import lru_cache

import numpy as np

from pgmwn_fast.data.reading import Reading

# What shop software calls a product with no category.
PLACEHOLDERS = (
    *("Uncategorized", "Uncategorised", "Unkategorisiert", "Non classé", "Sin categorizar", "Sin categoría"),
    *("Sem categoria", "Senza categoria", "Geen categorie", "Bez kategorii", "Без категории"),
    *(
        "未分類",
        "未分类",
        "Без категорії",
        "Okategoriserad",
        "Ukategorisert",
        "Nezařazené",
        "Chưa phân loại",
        "미분류",
    ),
)
ARROW = re.compile("(?:[>\u203a\u2192]|&gt;|(?<= )\u00bb(?= ))+")
_INVISIBLE = re.compile("[\0\u200b\ufeff]")
_LEVELS_TO_READ = 3
_SPELLINGS_TO_COMPARE = 20


def _normal_form(label: str) -> str:
    plain = ARROW.sub(" > ", _INVISIBLE.sub("", html.unescape(label)))
    return " ".join(unicodedata.normalize("NFKC", plain).split())


@lru_cache(maxsize=1 << 16)
def label_key(label: str) -> str:
    """Normalises a label, so that those which differ only in case, spacing, entities or Unicode form are equal."""
    return _normal_form(label).casefold()


def _bare_capitals(text: str) -> str:
    if text.isascii():
        return text.upper()
    return "".join(
        sign for sign in unicodedata.normalize("NFD", text.upper()) if not unicodedata.combining(sign)
    )


def _differ_in_case(first: str, second: str) -> bool:
    """Compares letter by letter. Capitals may lose their marks, as in Greek, and Turkish pairs its four i's anew."""

    def is_capital_of(capital: str, small: str) -> bool:
        return small.islower() and (capital == _bare_capitals(small) or (capital, small) == ("\u0130", "i"))

    first, second = _normal_form(first), _normal_form(second)
    return len(first) == len(second) and all(
        one.casefold() == other.casefold() or is_capital_of(one, other) or is_capital_of(other, one)
        for one, other in zip(first, second, strict=True)
    )


class _Categories:
    """Numbers categories as their labels come. No key can do that alone, since KIR may be either of two words."""

    def __init__(self, names: Iterable[str] = ()) -> None:
        self.names: list[str] = []
        self._by_key: dict[str, int] = {}
        self._by_capitals: dict[str, list[int]] = defaultdict(list)
        for name in names:
            self._add(name)

    def index(self, label: str) -> int:
        key = label_key(label)
        if key not in self._by_key:
            for index in self._by_capitals[_bare_capitals(key)][:_SPELLINGS_TO_COMPARE]:
                if _differ_in_case(label, self.names[index]):
                    return index
            self._add(label)
        return self._by_key[key]

    def _add(self, name: str) -> None:
        self._by_key[label_key(name)] = len(self.names)
        self._by_capitals[_bare_capitals(label_key(name))].append(len(self.names))
        self.names.append(name)


def category_names(labels: Iterable[str]) -> list[str]:
    """Returns one name per category, in its commonest spelling."""
    categories = _Categories()
    for label, _ in Counter(labels).most_common():
        categories.index(label)
    return sorted(categories.names, key=label_key)


def category_indices(labels: Sequence[str], names: Sequence[str]) -> np.ndarray:
    """Returns each label's index in `names`. Labels that are not there get indices from len(names) upwards."""
    categories = _Categories(names)
    index_of = {label: categories.index(label) for label in dict.fromkeys(labels)}
    return np.fromiter(map(index_of.__getitem__, labels), dtype=np.int64, count=len(labels))


def suggestion(label: str, names: Sequence[str]) -> str:
    """Returns a sentence that offers the name closest to an unknown label, or nothing."""
    key, name_of = label_key(label), {label_key(name): name for name in names}
    close = [path for path in name_of if path.endswith(f" > {key}")] or get_close_matches(key, name_of, 1)
    return f" Did you mean {name_of[close[0]]!r}?" if close else ""


def split_levels(path: str, separator: str | None) -> list[str]:
    """Returns a path's levels. A backslash keeps a separator within a name, as in Magento's `Cups\\/Mugs`."""
    if separator is None or separator == ">":
        parts = ARROW.split(path)
    else:
        parts = re.split(rf"(?<!\\){re.escape(separator)}", path)
    return [part.strip() for part in parts if part.strip()]


class LabelPaths:
    """Reads labels as paths. A code has the path of its description."""

    def __init__(self, reading: Reading) -> None:
        self._separator = reading.category_separator
        self._descriptions = {label_key(code): text for code, text in reading.descriptions.items()}

    def _path(self, label: str) -> tuple[str, list[str]]:
        described = self._descriptions.get(label_key(label))
        path = described or label
        return path, split_levels(path, None if described else self._separator) or [path]

    def levels(self, label: str) -> list[str]:
        return self._path(label)[1]

    def beginnings(self, label: str) -> list[str]:
        """Returns the path cut after each of its levels, shortest first, as it is written."""
        (path, levels), end, found = self._path(label), 0, []
        for level in levels:
            end = path.index(level, end) + len(level)
            found.append(path[:end])
        return found


def category_texts(categories: Sequence[str], reading: Reading) -> list[str]:
    """Words each category for the encoder: its leaf first, so that no cut loses it, then its nearest parents."""
    label_paths = LabelPaths(reading)
    paths = [[level.replace("_", " ") for level in reversed(label_paths.levels(name))] for name in categories]
    short = [", ".join(path[:_LEVELS_TO_READ]) for path in paths]
    uses = Counter(short)
    return [text if uses[text] == 1 else ", ".join(path) for text, path in zip(short, paths, strict=True)]
