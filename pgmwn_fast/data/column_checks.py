"""Compares a sample of a table's columns with its labels, to find the useful ones and those that leak the label."""

import logging
import re
from collections import Counter
from collections.abc import Sequence

from pgmwn_fast.data import guessing
from pgmwn_fast.data.fields import title_place
from pgmwn_fast.data.guessing import Column
from pgmwn_fast.data.labels import label_key, split_levels
from pgmwn_fast.errors import UserError

_WORD = re.compile(r"[^\W_]+")
_REFUSED_SHARE, _SUSPECT_SHARE = 0.9, 0.5
_FEWEST_TO_REFUSE = 10  # filled cells
_FEWEST_CODES, _CODE_SHARE = 10, 0.98
_FEWEST_TO_ADVISE = 100  # filled cells
_MOST_ADVISED = 5

logger = logging.getLogger(__name__)


def refuse_leaks(source: str, text: Sequence[Column], labels: Sequence[str], separator: str | None) -> None:
    """Refuses a text column that repeats the label, as words or as a code. `labels` has one for each of its cells."""
    title = text[title_place([column.name for column in text])] if text else None
    for column in text:
        pairs = _filled_pairs(column, labels)
        share = _repeating_share(pairs, separator)
        is_code = column is not title and _is_code_for_label(pairs)
        advice = "Its scores would not hold for new products: leave it out of the text columns"
        if is_code or (share >= _REFUSED_SHARE and len(pairs) >= _FEWEST_TO_REFUSE):
            raise UserError(
                f"in {source}, text column {column.name!r} repeats the label, and a model would only copy it. {advice}"
            )
        if share > _SUSPECT_SHARE:
            message = "Warning: in %s, text column %r mostly equals the label. The model will copy it. %s."
            logger.warning(message, source, column.name, advice)


def useful_columns(unused: Sequence[Column], labels: Sequence[str], separator: str | None) -> list[str]:
    """Names the columns whose words tell of the category, but none that follows from it, as its parent does."""

    def is_useful(column: Column) -> bool:
        pairs = _filled_pairs(column, labels)
        if len(pairs) < max(_FEWEST_TO_ADVISE, guessing.SPARSE_SHARE * len(labels)) or not column.has_words:
            return False
        if _foretold_share([(label, cell) for cell, label in pairs]) >= _CODE_SHARE:
            return False
        cells, own_labels = zip(*pairs, strict=True)
        is_leak = _repeating_share(pairs, separator) > _SUSPECT_SHARE
        return not is_leak and guessing.follows_texts(Column(-1, "", own_labels), cells) is True

    return [column.name for column in unused if is_useful(column)][:_MOST_ADVISED]


def _filled_pairs(column: Column, labels: Sequence[str]) -> list[tuple[str, str]]:
    return [(cell, label) for cell, label in zip(column.cells, labels, strict=True) if cell and label]


def _repeating_share(pairs: Sequence[tuple[str, str]], separator: str | None) -> float:
    """Returns the share of cells that have just the words of their label, or of its last level."""

    def words(text: str) -> list[str]:
        return _WORD.findall(label_key(text))

    spellings = {
        label: [words(text) for text in (label, *split_levels(label, separator)[-1:])]
        for label in {label for _, label in pairs}
    }
    return sum(words(cell) in spellings[label] for cell, label in pairs) / max(len(pairs), 1)


def _is_code_for_label(pairs: Sequence[tuple[str, str]]) -> bool:
    """Tells whether cells and labels go one to one, as a category's id or its translation does."""
    repeated = sum(count > 1 for count in Counter(label for _, label in pairs).values())
    both_ways = _foretold_share(pairs), _foretold_share([(label, cell) for cell, label in pairs])
    return repeated >= _FEWEST_CODES and min(both_ways) >= _CODE_SHARE


def _foretold_share(pairs: Sequence[tuple[str, str]]) -> float:
    """Returns how often a key that comes again has the value that it had the last time."""
    last: dict[str, str] = {}
    is_same = []
    for key, value in pairs:
        if key in last:
            is_same.append(last[key] == value)
        last[key] = value
    return sum(is_same) / max(len(is_same), 1)
