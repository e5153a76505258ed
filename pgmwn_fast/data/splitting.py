"""A seeded split by category that keeps near-identical titles on one side."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pgmwn_fast.data.catalogue import Catalogue, category_indices, category_names

HELD_OUT_SHARE = 0.1
_NOT_LETTERS = re.compile(r"[\W\d_]+")


@dataclass(frozen=True)
class Inputs:
    """The labelled files of a run."""

    data: Catalogue
    valid: Catalogue | None = None
    test: Catalogue | None = None
    trusted: Catalogue | None = None
    """For meta batches."""

    def split(self, seed: int) -> tuple[np.ndarray, Catalogue, Catalogue | None]:
        """The training rows of `data`, the validation rows and the test rows.

        Without `valid`, a part of `data` is held out for it, and another for a missing `test`.
        """
        data = self.data
        if self.valid is not None:
            return np.arange(len(data)), self.valid, self.test
        targets = category_indices(data.labels, category_names(data.labels))
        shares = [HELD_OUT_SHARE] * (1 if self.test else 2)
        pinned = self.trusted.titles if self.trusted else ()
        training_rows, *held_out = split_rows(data.titles, targets, shares, seed, pinned)
        return training_rows, data.select(held_out[0]), self.test or data.select(held_out[1])


def _twin_key(title: str) -> str:
    """Titles that differ only in case, digits or punctuation are twins: sizes and colours of one product."""
    return _NOT_LETTERS.sub("", title.casefold()) or title


def split_rows(
    titles: Sequence[str], targets: np.ndarray, shares: Sequence[float], seed: int, pinned: Sequence[str] = ()
) -> list[np.ndarray]:
    """The indices of the training rows, then of one held-out part per share.

    Every category keeps at least one training row, and twins of the `pinned` titles are never held out.
    """
    twins = defaultdict(list)
    for row, title in enumerate(titles):
        twins[_twin_key(title)].append(row)
    for title in pinned:
        twins.pop(_twin_key(title), None)

    sizes = np.bincount(targets)
    # A random start rounds each category's quota up or down, so that small categories are held out too.
    wanted = np.floor(np.outer(shares, sizes) + np.random.default_rng(seed).random((len(shares), len(sizes))))
    quotas, training_rows = wanted.tolist(), sizes.tolist()
    part_of = np.zeros(len(titles), dtype=np.int64)
    for key in sorted(twins, key=lambda key: hashlib.sha256(f"{seed} {key}".encode()).digest()):
        rows = twins[key]
        members: dict[int, int] = defaultdict(int)
        for row in rows:
            members[int(targets[row])] += 1
        if any(count >= training_rows[category] for category, count in members.items()):
            continue
        for part, quota in enumerate(quotas, start=1):
            if 2 * sum(quota[category] for category in members) > len(rows):  # closer to the quota with them
                part_of[rows] = part
                for category, count in members.items():
                    quota[category] -= count
                    training_rows[category] -= count
                break
    return [np.flatnonzero(part_of == part) for part in range(len(shares) + 1)]
