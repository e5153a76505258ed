"""Splits rows by a seed, so that near-identical titles stay on one side and a row keeps its side as the file grows."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pgmwn_fast.data.catalogue import Catalogue, category_indices, category_names
from pgmwn_fast.data.hashing import hashes
from pgmwn_fast.data.tokens import plain_text
from pgmwn_fast.errors import UserError

HELD_OUT_SHARE = 0.1
FEW_VALIDATION_ROWS = 100
"""Fewer than this choose no epoch."""
_NO_KEYS = np.zeros(0, dtype=np.uint64)
_NOT_LETTERS = re.compile(r"[\W\d_]+")
_NOT_ASCII_LETTERS = bytes(code for code in range(128) if not chr(code).isalpha())


class Partition(NamedTuple):
    training_rows: np.ndarray
    """Indices into the main file."""
    valid: Catalogue
    test: Catalogue | None


@dataclass(frozen=True)
class Inputs:
    """The labelled files of a run."""

    data: Catalogue
    valid: Catalogue | None = None
    test: Catalogue | None = None
    trusted: Catalogue | None = None
    """For meta batches."""

    def split(self, seed: int, trained_before: np.ndarray = _NO_KEYS) -> Partition:
        """Divides the rows into those for training, validation and testing.

        Without `valid`, a part of `data` is held out for it, and another for a missing `test`. Rows that a `split`
        column marks take those places first. Pairs are split by their query. `trained_before` are the `family_keys`
        of an earlier model's training rows.
        """
        data = self.data
        rows = np.array(data.rows_in("train")) if data.parts else np.arange(len(data))
        if not len(rows):
            raise UserError("the column 'split' of --data marks no row as train")
        valid, test = self.valid or _marked(data, "valid"), self.test or _marked(data, "test")
        if valid is not None:
            return Partition(rows, valid, test)
        pool = data.select(rows) if data.parts else data
        targets = category_indices(pool.labels, category_names(pool.labels))
        shares = [HELD_OUT_SHARE] * (1 if test else 2)
        trusted = (self.trusted.queries or self.trusted.titles) if self.trusted else ()
        pinned = np.concatenate([family_keys(trusted, seed), trained_before])
        kept, *held_out = split_rows(pool.queries or pool.titles, targets, shares, seed, pinned, pool.groups)
        return Partition(rows[kept], pool.select(held_out[0]), test or pool.select(held_out[1]))

    def held_out_rows(self, part: Catalogue | None) -> np.ndarray:
        """Finds the rows in `data` of a part that `split` drew. One that the user gave or marked has none."""
        if (
            not part
            or part is self.valid
            or part is self.test
            or len(part.rows_in("train")) < len(part.parts or ())
        ):
            return np.zeros(0, dtype=np.int64)
        return np.searchsorted(self.data.row_numbers, part.row_numbers)

    def final_test(self, partition: Partition) -> Catalogue | None:
        """Returns the rows for the test score. Held-out validation rows join in if they are too few to choose an epoch.

        They have then had no say in any prediction, and a small file's score needs every row that it can get.
        """
        valid, test = map(self.held_out_rows, (partition.valid, partition.test))
        if len(test) and len(valid) < FEW_VALIDATION_ROWS:
            return self.data.select(np.union1d(valid, test))
        return partition.test


def _marked(data: Catalogue, part: str) -> Catalogue | None:
    rows = data.rows_in(part)
    return data.select(rows) if rows else None


def _twin_key(title: str) -> bytes:
    """Reduces a title to its letters, which the sizes and colours of one product often share.

    Titles with the same key are called twins.
    """
    text = plain_text(title)
    if text.isascii():  # the same result, several times sooner
        letters = text.encode().lower().translate(None, _NOT_ASCII_LETTERS)
    else:
        letters = _NOT_LETTERS.sub("", unicodedata.normalize("NFKC", text).casefold()).encode()
    return letters or title.encode()


def family_keys(titles: Iterable[str], seed: int) -> np.ndarray:
    return hashes(map(_twin_key, titles), seed)


def _group_keys(groups: Sequence[str], seed: int, otherwise: np.ndarray) -> np.ndarray:
    """Hashes each row's group. A row with none gets its key from `otherwise`."""
    names = [group.strip().casefold().encode() for group in groups]
    return np.where(list(map(bool, names)), hashes((b"group " + name for name in names), seed), otherwise)


def group_numbers(data: Catalogue) -> np.ndarray:
    """Numbers the groups. A row with none is a group by itself."""
    rows = np.arange(len(data))
    return _first_rows(_group_keys(data.groups, 0, rows.astype(np.uint64))) if data.groups else rows


def family_numbers(data: Catalogue) -> np.ndarray:
    """Numbers the families from 0. See `split_rows`."""
    return _families(_first_rows(family_keys(data.queries or data.titles, 0)), group_numbers(data))


def _first_rows(keys: np.ndarray) -> np.ndarray:
    """Returns, for each row, the first row that has its key."""
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return first[inverse]


def _families(*links: np.ndarray) -> np.ndarray:
    """Numbers the rows so that those which are linked, however indirectly, share a number.

    Each of `links` gives every row another row.
    """
    from scipy.sparse import coo_array, csgraph

    size = len(links[0])
    ends = np.tile(np.arange(size), len(links)), np.concatenate(links)
    graph = coo_array((np.ones(len(ends[0]), dtype=bool), ends), shape=(size, size))
    return csgraph.connected_components(graph, directed=False)[1]


def split_rows(
    titles: Sequence[str],
    targets: np.ndarray,
    shares: Sequence[float],
    seed: int,
    pinned: np.ndarray = _NO_KEYS,
    groups: Sequence[str] | None = None,
) -> list[np.ndarray]:
    """Returns the indices of the training rows, then of one held-out part per share.

    A family is the rows that twin titles and `groups` link. Its side comes from a hash and not from a quota, so it
    does not depend on the other rows, their order or their labels. Every exception moves a family into training, and
    stays true when rows are appended: it has a category's first row, one of its `family_keys` is `pinned`, or a later
    row has joined families of different sides.
    """
    rows, twins = np.arange(len(titles)), family_keys(titles, seed)
    draws, family = twins, _first_rows(twins)
    is_founder = family == rows
    if groups is not None:
        draws = _group_keys(groups, seed, twins)
        first_of_group = _first_rows(draws)
        is_founder &= first_of_group == rows
        family = _families(family, first_of_group)
    drawn = (np.searchsorted(np.cumsum(shares), draws / 2.0**64, side="right") + 1) % (len(shares) + 1)

    part_of = np.zeros(len(rows), dtype=np.int64)  # by family
    part_of[family[is_founder]] = drawn[is_founder]
    must_train = is_founder & (drawn != part_of[family])
    must_train |= (_first_rows(targets) == rows) | np.isin(twins, pinned)
    part_of[family[must_train]] = 0
    return [np.flatnonzero(part_of[family] == part) for part in range(len(shares) + 1)]
