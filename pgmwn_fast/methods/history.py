"""What the model has thought of each training row so far."""

import numpy as np
import torch
from torch import Tensor, nn

_KEPT_CATEGORIES = 4


class RowHistory(nn.Module):
    """A network learns right labels before it memorises wrong ones, so a row's past says more than its present."""

    visits: Tensor
    margin_sums: Tensor
    epoch_margins: Tensor
    """The mean margins as they were when this epoch began."""
    probabilities: Tensor
    """[n, kept] of the row's likeliest categories, averaged with the factor 0.5 per visit."""
    categories: Tensor
    category_totals: Tensor
    """[C, 2] the visits to each category's rows, and the sum of their margins."""

    def __init__(self, rows: int, categories: int) -> None:
        super().__init__()
        kept = min(_KEPT_CATEGORIES, categories)
        self.register_buffer("visits", torch.zeros(rows))
        self.register_buffer("margin_sums", torch.zeros(rows))
        self.register_buffer("epoch_margins", torch.zeros(rows))
        self.register_buffer("probabilities", torch.zeros(rows, kept))
        self.register_buffer("categories", torch.zeros(rows, kept, dtype=torch.long))
        self.register_buffer("category_totals", torch.zeros(categories, 2))

    def mean_margins(self, rows: Tensor | slice = slice(None)) -> Tensor:
        return self.margin_sums[rows] / self.visits[rows].clamp_min(1)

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
        self.epoch_margins.copy_(self.mean_margins())

    def distances(self, mean_margins: Tensor, target: Tensor) -> Tensor:
        """Minus the margin, forgiven by as much as the category's rows fall short on average.

        Otherwise every row of a category that is hard, or not yet learned, would look wrong and be relabelled.
        """
        visits, margin_sum = self.category_totals[target].unbind(1)
        return (margin_sum / visits.clamp_min(1)).clamp_max(0) - mean_margins

    def likeliest_categories(self, targets: np.ndarray) -> np.ndarray:
        """[n, kept]. A row that has not been visited has only its own."""
        return np.where(
            self.visits.cpu().numpy()[:, None] > 0, self.categories.cpu().numpy(), targets[:, None]
        )

    def blend(self, rows: Tensor, margins: Tensor, probabilities: Tensor) -> tuple[Tensor, Tensor]:
        """The margins [N] and probabilities [N, C] of one more visit, averaged with the past."""
        visits = self.visits[rows]
        past = torch.zeros_like(probabilities).scatter_add_(
            1, self.categories[rows], self.probabilities[rows]
        )
        blended = probabilities.lerp(past, 0.5 * (visits[:, None] > 0).to(past.dtype))
        return (self.margin_sums[rows] + margins) / (visits + 1), blended

    def likeliest(self, probabilities: Tensor) -> tuple[Tensor, Tensor]:
        """What is kept of `probabilities` [N, C]: the largest, and their categories."""
        largest, categories = probabilities.topk(self.categories.shape[1])
        return largest, categories

    def remember(
        self, rows: Tensor, target: Tensor, margins: Tensor, likeliest: tuple[Tensor, Tensor]
    ) -> None:
        """One more visit, with its own `margins` and its blended probabilities. No row comes twice in `rows`."""
        self.probabilities[rows], self.categories[rows] = likeliest
        self.margin_sums[rows] += margins
        self.visits[rows] += 1
        self.category_totals.index_add_(0, target, torch.stack([torch.ones_like(margins), margins], dim=1))
