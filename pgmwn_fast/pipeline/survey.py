"""Embeds a sample of the rows before training. The label model and the review queue draw on it."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pgmwn_fast.data.splits import Splits
from pgmwn_fast.data.tokens import Tokens
from pgmwn_fast.methods.labels.names import name_evidence
from pgmwn_fast.methods.labels.queue import MOST_CANDIDATES
from pgmwn_fast.methods.labels.space import Space
from pgmwn_fast.models.classifier import Classifier

_ROWS_PER_CATEGORY = 4


class Candidates(NamedTuple):
    """The rows that the review queue is chosen from."""

    rows: np.ndarray
    vectors: Tensor
    labels: np.ndarray
    doubts: np.ndarray
    """From 0 to 1: how far the category names contradict the label. The trained network no longer sees that."""


class Survey:
    """Embeds each row once. Every rank draws the same rows."""

    def __init__(self, classifier: Classifier, splits: Splits, seed: int) -> None:
        self._classifier, self._splits = classifier, splits
        self.generator = np.random.default_rng(seed)
        self.shuffled = self.generator.permutation(splits.training_rows)
        self._embedded: dict[int, Tensor] = {}

    @cached_property
    def _names(self) -> Tensor:
        return self.embeddings(self._splits.names)

    def sample(self, count: int) -> np.ndarray:
        """Draws `count` training rows, and more of each category that has too few among them."""
        targets = self._splits.data.targets[self.shuffled]
        by_category = np.argsort(targets, kind="stable")
        places, in_order = np.arange(len(targets)), targets[by_category]
        is_chosen = places < count
        is_chosen[by_category] |= places - np.searchsorted(in_order, in_order) < _ROWS_PER_CATEGORY
        return self.shuffled[is_chosen]

    def embeddings(self, tokens: Tokens) -> Tensor:
        return self._classifier.embeddings(tokens).float().cpu()

    def _of_rows(self, rows: np.ndarray) -> Tensor:
        new = np.array([row for row in rows.tolist() if row not in self._embedded])
        if len(new):
            found = self.embeddings(self._splits.data.tokens.select(new))
            self._embedded.update(zip(new.tolist(), found, strict=True))
        return torch.stack([self._embedded[row] for row in rows.tolist()])

    def space_of(self, rows: np.ndarray) -> tuple[Space, Tensor, Tensor]:
        """Returns the space of these rows of the main file, their vectors and those of the names."""
        embeddings, tokens = self._of_rows(rows), self._splits.data.tokens.select(rows)
        space = Space(embeddings, tokens)
        return space, space.titles(embeddings, tokens), space.names(self._names, self._splits.names)

    def candidates(self, rows: np.ndarray, labels: np.ndarray) -> Candidates:
        """`labels` are those of all rows before any review, or -1."""
        rows = rows[:MOST_CANDIDATES]
        _, vectors, names = self.space_of(rows)
        given = torch.from_numpy(labels[rows])
        beliefs = name_evidence(vectors, given, names).beliefs
        support = (beliefs.probabilities * (beliefs.categories == given[:, None])).sum(1)
        return Candidates(rows, vectors, labels[rows], 1 - support.numpy())
