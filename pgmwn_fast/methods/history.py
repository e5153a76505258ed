"""Keeps what the model has thought of each training row so far."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from pgmwn_fast.ops._weighting.history import History, blended_probabilities, margin_distances

KEPT_CATEGORIES = 4


class PastVisits(NamedTuple):
    """The contents of a `RowHistory` on the host, one entry per row. A row with no visits has no past."""

    visits: np.ndarray
    margin_sums: np.ndarray
    probabilities: np.ndarray
    categories: np.ndarray

    def select(self, rows: np.ndarray | slice) -> "PastVisits":
        return PastVisits(*(column[rows] for column in self))

    def followed_by(self, later: "PastVisits") -> "PastVisits":
        """Adds the `later` visits. A row that has one takes its probabilities."""
        is_later = later.visits[:, None] > 0
        return PastVisits(
            self.visits + later.visits,
            self.margin_sums + later.margin_sums,
            np.where(is_later, later.probabilities, self.probabilities),
            np.where(is_later, later.categories, self.categories),
        )

    def likeliest_categories(self, targets: np.ndarray) -> np.ndarray:
        """Returns [n, kept]. A row that has not been visited has only its own."""
        return np.where(self.visits[:, None] > 0, self.categories, targets[:, None])


class RowHistory(nn.Module):
    """Holds a `History` as buffers.

    A network learns right labels before it memorises wrong ones, so a row's past says more than its present.
    """

    visits: Tensor
    margin_sums: Tensor
    epoch_margins: Tensor
    """The mean margins as they were when this epoch began."""
    probabilities: Tensor
    categories: Tensor
    category_totals: Tensor

    def __init__(self, rows: int, categories: int) -> None:
        super().__init__()
        kept = min(KEPT_CATEGORIES, categories)
        self.register_buffer("visits", torch.zeros(rows))
        self.register_buffer("margin_sums", torch.zeros(rows))
        self.register_buffer("epoch_margins", torch.zeros(rows))
        self.register_buffer("probabilities", torch.zeros(rows, kept))
        self.register_buffer("categories", torch.zeros(rows, kept, dtype=torch.long))
        self.register_buffer("category_totals", torch.zeros(categories, 2))

    @property
    def tensors(self) -> History:
        return History(
            self.visits, self.margin_sums, self.probabilities, self.categories, self.category_totals
        )

    def past(self) -> PastVisits:
        buffers = self.visits, self.margin_sums, self.probabilities, self.categories
        return PastVisits(*(buffer.to("cpu", copy=True).numpy() for buffer in buffers))

    def restore(self, past: PastVisits, targets: np.ndarray) -> None:
        """Replaces every row's past, in place. An earlier run may have kept another number of categories."""
        visits, margin_sums, probabilities, categories = map(torch.from_numpy, past)
        kept = min(categories.shape[1], self.categories.shape[1])
        self.probabilities[:, :kept] = probabilities[:, :kept].to(self.probabilities)
        self.categories[:, :kept] = categories[:, :kept].to(self.categories)
        totals = torch.stack([visits, margin_sums], dim=1).to(self.visits)
        self.visits[:], self.margin_sums[:] = totals.unbind(1)
        self.category_totals.zero_().index_add_(0, torch.from_numpy(targets).to(totals.device), totals)

    def start_epoch(self) -> None:
        self.epoch_margins.copy_(self.margin_sums / self.visits.clamp_min(1))

    def distances(self, mean_margins: Tensor, target: Tensor) -> Tensor:
        return margin_distances(self.tensors, mean_margins, target)

    def blend(self, rows: Tensor, margins: Tensor, probabilities: Tensor) -> tuple[Tensor, Tensor]:
        """Averages the margins [N] and probabilities [N, C] of one more visit with the past, and records nothing."""
        mean_margins = (self.margin_sums[rows] + margins) / (self.visits[rows] + 1)
        return mean_margins, blended_probabilities(self.tensors, rows, probabilities)
