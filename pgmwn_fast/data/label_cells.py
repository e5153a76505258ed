"""Takes from one label cell what it says by itself: listed paths, without markup and sales text, or a placeholder."""

import ast
import json
import re
from contextlib import suppress
from itertools import takewhile
from typing import Any

from pgmwn_fast.data.io.cells import join_text, unguarded
from pgmwn_fast.data.labels import ARROW, PLACEHOLDERS, label_key
from pgmwn_fast.data.tokens import MARKUP

_PLACEHOLDER_KEYS = frozenset(map(label_key, PLACEHOLDERS))
# `NA` and `null` are absent on purpose: they are as often a name.
_GAP = re.compile(
    r"NULL|NaN|nan|\\N|[-\u2013\u2014_?.*/ ]+|(?i:missing|none|unknown|undefined|unassigned|unspecified|#?n/a|tbd"
    r"|not (?:specified|available|assigned|set|found)|no category|\((?:blank|none|empty|not set)\))"
)
_BIGCOMMERCE_PATH = re.compile(r"Category Path: ([^|]*)")
_SENTENCE_END = re.compile(r"(?:[^\W\d]{4}|\d|\))[.!]$|[。\uff01]$")
_LONG_WORDS = 12


def is_gap(level: str) -> bool:
    """Tells whether a text is what people and programs write for a missing value."""
    return bool(_GAP.fullmatch(level))


def is_placeholder(cell: str) -> bool:
    return not cell or is_gap(cell) or label_key(cell[:100]) in _PLACEHOLDER_KEYS


def is_sentence(level: str) -> bool:
    words = len(level.replace("&", "").split())
    is_ended = bool(_SENTENCE_END.search(level[-5:])) and (words >= 4 or level[-1] > "\u3000")
    return is_ended or words > _LONG_WORDS


def plain_cell(cell: str) -> str:
    """Drops a guarding apostrophe, HTML tags and stray separators at either end."""
    cell = unguarded(cell.strip())
    if "<" in cell and MARKUP.search(cell):
        cell = " ".join(MARKUP.sub(" ", cell).split())
    if cell.endswith((",", ";", "|")) and not re.search(r"(?:&#?\w+;|\\.)$", cell[-12:]):
        cell = cell.rstrip(",;| ")
    return cell.lstrip(",;| ")


def listed_paths(cell: str) -> list[str] | None:
    """Parses a cell that holds a list of levels, a list of paths, or objects with names. Others give None."""
    cell = cell.strip()
    if cell.startswith(("Category Name: ", "Category ID: ")):
        return [path.strip() for path in _BIGCOMMERCE_PATH.findall(cell)] or None
    if not re.match(r"""\[\s*[\[\]{"']|\[null|\{\s*["'}]""", cell):
        return None
    # pandas writes a list into a CSV cell as a Python literal, and an array as one with no commas.
    for parse in (
        json.loads,
        lambda text: ast.literal_eval(re.sub(r"""(?<=\S['"])\s+(?=['"]\S)""", ",", text)),
    ):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = parse(cell)
            items = value if isinstance(value, list) else [value]
            if not all(isinstance(item, list) or ARROW.search(plain_cell(_name(item))) for item in items):
                items = [items]
            return [_path(item if isinstance(item, list) else [item]) for item in items]
    return None


def _name(item: Any) -> str:
    if isinstance(item, dict):
        item = next((item[key] for key in ("name", "title", "label", "text") if key in item), item)
    return join_text([item])


def _path(items: list[Any]) -> str:
    """Joins levels. Markup below a plain first level is a piece of the product's page, as is all after it."""
    levels = list(filter(None, map(_name, items)))
    if levels and not MARKUP.search(levels[0]):
        levels = list(takewhile(lambda level: not MARKUP.search(level), levels))
    return " > ".join(filter(None, (plain_cell(level) if "<" in level else level for level in levels)))
