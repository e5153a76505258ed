"""Divides a product's text columns between the encoder and the n-gram model.

The encoder's time grows with its text, and a long description would drown the title in its mean. The n-gram model
reads any length cheaply, and weighs the title apart from the rest.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from pgmwn_fast.data import hints
from pgmwn_fast.data.columns import TEXT_NAMES, base_name, plain_name
from pgmwn_fast.data.io.cells import join_text
from pgmwn_fast.data.tokens import Tokens, plain_text

SHORT_CHARACTERS, FILLED_CHARACTERS = 24, 100  # a title under the first is filled up to the second
DETAIL_CHARACTERS = 500
DETAIL_TOKENS = 256
_TITLE_NAMES = [plain_name(name) for name in TEXT_NAMES]


class Fields(NamedTuple):
    title: str
    """A short one is filled up from the details."""
    details: str
    """The other columns, shortest first, so that a cut takes from the longest."""


def title_place(names: Sequence[str]) -> int:
    """Finds the title among the names of the text columns. If none sounds like one, it is the first that could be."""

    def rank(name: str) -> int:
        if base_name(name) in _TITLE_NAMES:
            return _TITLE_NAMES.index(base_name(name))
        is_other = any(hint.is_in(name) for hint in (hints.OTHER, hints.SOURCE, hints.CATEGORY, hints.GROUP))
        return len(_TITLE_NAMES) + (2 if is_other else not hints.TITLE.is_in(name))

    return min(range(len(names)), key=lambda place: rank(names[place]))


def fields_of(cells: Sequence[Any], place_of_title: int) -> Fields:
    # Each cell is cleaned alone, or a comment that one leaves open would hide the next.
    texts = [plain_text(join_text([cell])) for cell in cells]
    texts = [text if any(map(str.isalnum, text)) else "" for text in texts]
    title = texts.pop(place_of_title)
    details = " ".join(sorted((text[:DETAIL_CHARACTERS] for text in texts if text), key=len))
    room = FILLED_CHARACTERS - len(title) if len(title) < SHORT_CHARACTERS else 0
    filling = details if len(details) <= room else details[:room].rsplit(" ", 1)[0]
    return Fields(f"{title} {filling}".strip(), details)


def tokenize_fields(
    fields: Sequence[Fields], max_tokens: int, tokenize: Callable[[Sequence[str], int], Tokens]
) -> Tokens:
    """Returns the titles' tokens with those of the details. `tokenize` takes texts, and the length to cut them to."""
    details = tokenize([row.details for row in fields], DETAIL_TOKENS)
    has_details = np.array([bool(row.details) for row in fields], dtype=bool)
    titles = tokenize([row.title for row in fields], max_tokens)
    return replace(titles, details=replace(details, lengths=details.lengths * has_details))
