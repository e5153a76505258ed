"""Refuses labels that cannot be categories, before a model trains on them and reports success."""

import re
from collections import Counter
from collections.abc import Callable, Sequence

from pgmwn_fast.data.label_cells import is_sentence
from pgmwn_fast.data.label_lists import MARKS, pieces_of
from pgmwn_fast.data.labels import label_key, split_levels
from pgmwn_fast.data.reading import Reading
from pgmwn_fast.errors import UserError

_FEWEST_ROWS_FOR_SHARES = 20
_AMOUNT = r"\d[\d.,' ]*"
_CURRENCY = r"(?:[A-Z]{0,2}\$|[€£¥₹₽₺₩円元]|USD|EUR|GBP|CHF|INR|BRL|TRY|TL|PLN|Rs\.?|Rp|kr\.?|zł|руб\.?)"
_PRICE = re.compile(rf"{_CURRENCY}\s?{_AMOUNT}|{_AMOUNT}\s?{_CURRENCY}")
_DECIMAL = re.compile(r"[1-9][\d,' ]*\.\d\d|[1-9][\d.' ]*,\d\d|0[.,]\d\d")
_ADDRESS = re.compile(r"https?://\S+\.(?:jpe?g|png|webp|gif)\b.*", re.IGNORECASE)


def check_labels(source: str, labels: Sequence[str], reading: Reading, known: Sequence[str]) -> None:
    """Checks a file's labels. Those that the model knows, or that `--categories` describes, are not in doubt."""
    trusted = set(map(label_key, [*known, *reading.descriptions]))
    rows: Counter[str] = Counter()
    spelling: dict[str, str] = {}
    for label, count in Counter(labels).items():
        if label_key(label) not in trusted:
            rows[spelling.setdefault(label_key(label), label)] += count

    def refuse_if(share: float, test: Callable[[str], object], problem: str, advice: str) -> None:
        found = list(filter(test, rows))
        if len(found) >= 3 and sum(rows[label] for label in found) > share * len(labels):
            examples = ", ".join(repr(label[:120]) for label in found[:: len(found) // 3][:3])
            raise UserError(
                f"{source}, column {reading.label_column!r}: {problem}, such as {examples}. {advice}"
            )

    def levels(label: str) -> list[str]:
        return split_levels(label, reading.category_separator) or [label]

    other_column = "Name the column of the categories with --label-column"
    or_describe = f"{other_column} or, if these are right, describe them in a file for --categories"
    refuse_if(0.5, _PRICE.fullmatch, "the labels look like prices", or_describe)
    refuse_if(0.3, _DECIMAL.fullmatch, "the labels look like prices", or_describe)
    refuse_if(0.5, _ADDRESS.fullmatch, "the labels look like pictures' addresses", other_column)
    refuse_if(0.5, lambda label: is_sentence(levels(label)[0]), "the labels look like sentences", or_describe)
    if len(labels) < _FEWEST_ROWS_FOR_SHARES:
        return
    mark = _list_mark([label for label in rows if len(levels(label)) == 1], len(rows))
    if mark:
        advice = f"Take the first of each with --category-separator {mark!r} --category-depth 1. Or: {other_column}"
        refuse_if(0.4, lambda label: rows[label] == 1 and mark in label, "the labels look like lists", advice)
    has_paths = 2 * sum(len(levels(label)) > 1 for label in rows) > len(rows)
    advice = "Keep only the paths' first levels with --category-depth" if has_paths else other_column
    refuse_if(0.8, lambda label: rows[label] == 1, "nearly every row has a category of its own", advice)


def _list_mark(labels: Sequence[str], count: int) -> str | None:
    """Finds a mark in most of the `count` labels, which are then more than the pieces that they are made of."""
    for mark in MARKS:
        lists = [pieces_of(label, mark) for label in labels if mark in label]
        if 2 * len(lists) > count and len({piece for pieces in lists for piece in pieces}) < len(lists):
            return mark
    return None
