"""Holds each row's likeliest categories, and scores rows against the category means that those imply."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

_KEPT_CATEGORIES = 6
_CHUNK_ELEMENTS = 2**20


def chunks(rows: int, width: int) -> Iterator[slice]:
    """Cuts `rows` into slices for which a table of `width` columns is small."""
    step = max(_CHUNK_ELEMENTS // width, 64)
    return (slice(start, start + step) for start in range(0, rows, step))


class Beliefs(NamedTuple):
    """The largest probabilities [n, kept] of each row, largest first, and their categories."""

    probabilities: Tensor
    categories: Tensor

    @classmethod
    def of(cls, logits: Iterable[Tensor]) -> "Beliefs":
        """Takes the logits of one chunk after another."""
        parts = [chunk.softmax(1).topk(min(_KEPT_CATEGORIES, chunk.shape[1])) for chunk in logits]
        return cls(*map(torch.cat, zip(*parts, strict=True)))

    @classmethod
    def certain(cls, categories: Tensor) -> "Beliefs":
        """A category of -1 stands for no belief at all."""
        return cls((categories >= 0).float()[:, None], categories.clamp_min(0)[:, None])

    def select(self, rows: Tensor | slice) -> "Beliefs":
        return Beliefs(self.probabilities[rows], self.categories[rows])

    def with_certain(self, rows: Tensor, categories: Tensor) -> "Beliefs":
        changed = Beliefs(self.probabilities.index_fill(0, rows, 0), self.categories.clone())
        changed.probabilities[rows, 0], changed.categories[rows, 0] = 1.0, categories
        return changed

    def dense(self, categories: int) -> Tensor:
        """Returns [n, categories]. Any axes between the first and the last are summed."""
        table = torch.zeros(len(self.categories), categories)
        return table.scatter_add_(1, self.categories.flatten(1), self.probabilities.flatten(1))


class Prototypes:
    """Each category's sum of unit vectors, with every row counted by its belief in that category."""

    def __init__(self, vectors: Tensor, beliefs: Beliefs, categories: int) -> None:
        rows = torch.arange(len(vectors)).repeat_interleave(beliefs.categories.shape[1])
        places, values = torch.stack([beliefs.categories.flatten(), rows]), beliefs.probabilities.flatten()
        shares = torch.sparse_coo_tensor(places, values, (categories, len(vectors)), check_invariants=False)
        self.sums = shares @ vectors
        self.sizes = torch.bincount(places[0], values, categories)
        self._squared_lengths = self.sums.square().sum(1)

    def cosines(self, vectors: Tensor, own: Tensor) -> Tensor:
        """Returns [n, C]. `own` [n, C] is each row's part in the sums, which is left out: no row vouches for itself."""
        dots = vectors @ self.sums.T
        return (dots - own) / (self._squared_lengths - 2 * own * dots + own**2).clamp_min(1e-2).sqrt()
