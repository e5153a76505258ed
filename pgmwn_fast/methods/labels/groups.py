"""Gathers suspect rows that went wrong in the same way, so that a user can mend the rule behind them."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pgmwn_fast.methods.audit import Audit

_FEWEST_ROWS = 5
_MOST_GROUPS = 200
_TITLES_READ = 500
_LEAST_WORD_LEAD = 0.4
_WORD = re.compile(r"[^\W\d_]{2,}")


class Group(NamedTuple):
    """Rows that are in one category and look like another."""

    category: int
    suggestion: int
    rows: np.ndarray
    """The most suspect first."""
    word: str
    """A word that sets them apart from the rest of their category, or nothing."""


def find_groups(titles: Sequence[str], labels: np.ndarray, audit: Audit) -> list[Group]:
    """Returns the largest groups first."""
    suspects = audit.suspects(labels)
    pairs = np.stack([labels[suspects], audit.suggestions[suspects]], axis=1)
    distinct, pair_of, sizes = np.unique(pairs, axis=0, return_inverse=True, return_counts=True)
    largest = np.argsort(-sizes, kind="stable")[:_MOST_GROUPS]
    groups = []
    for pair in largest[sizes[largest] >= _FEWEST_ROWS]:
        category, suggestion = distinct[pair].tolist()
        rows = suspects[pair_of.ravel() == pair]
        rest = np.flatnonzero((labels == category) & (audit.suspicions <= 0.5))
        word = _telling_word(titles, rows, rest)
        groups.append(Group(category, suggestion, rows, word))
    return groups


def _telling_word(titles: Sequence[str], rows: np.ndarray, rest: np.ndarray) -> str:
    def shares(chosen: np.ndarray) -> dict[str, float]:
        chosen = chosen[:_TITLES_READ]
        counts = Counter(word for row in chosen for word in set(_WORD.findall(titles[row].casefold())))
        return {word: count / len(chosen) for word, count in counts.items()}

    elsewhere = shares(rest)
    leads = [(share - elsewhere.get(word, 0), word) for word, share in shares(rows).items()]
    lead, word = max(leads, default=(0, ""))
    return word if lead >= _LEAST_WORD_LEAD else ""
