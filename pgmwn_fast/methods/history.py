"""Keeps what the model has thought of each training row so far."""

import numpy as np
import torch
from torch import Tensor, nn

from pgmwn_fast.ops._weighting.history import History, blended_probabilities, margin_distances

_KEPT_CATEGORIES = 4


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
        kept = min(_KEPT_CATEGORIES, categories)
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

    def restore(
        self,
        rows: Tensor,
        target: Tensor,
        visits: Tensor,
        margin_sums: Tensor,
        probabilities: Tensor,
        categories: Tensor,
    ) -> None:
        """Takes over the past of `rows` from an earlier run, which may have kept another number of categories."""
        kept = min(categories.shape[1], self.categories.shape[1])
        self.probabilities[rows, :kept] = probabilities[:, :kept].to(self.probabilities)
        self.categories[rows, :kept] = categories[:, :kept].to(self.categories)
        totals = torch.stack([visits, margin_sums], dim=1).to(self.visits)
        self.visits[rows], self.margin_sums[rows] = totals.unbind(1)
        self.category_totals.index_add_(0, target.to(totals.device), totals)

    def start_epoch(self) -> None:
        self.epoch_margins.copy_(self.margin_sums / self.visits.clamp_min(1))

    def distances(self, mean_margins: Tensor, target: Tensor) -> Tensor:
        return margin_distances(self.tensors, mean_margins, target)

    def likeliest_categories(self, targets: np.ndarray) -> np.ndarray:
        """Returns [n, kept]. A row that has not been visited has only its own."""
        is_visited = self.visits.cpu().numpy()[:, None] > 0
        return np.where(is_visited, self.categories.cpu().numpy(), targets[:, None])

    def blend(self, rows: Tensor, margins: Tensor, probabilities: Tensor) -> tuple[Tensor, Tensor]:
        """Averages the margins [N] and probabilities [N, C] of one more visit with the past, and records nothing."""
        mean_margins = (self.margin_sums[rows] + margins) / (self.visits[rows] + 1)
        return mean_margins, blended_probabilities(self.tensors, rows, probabilities)
