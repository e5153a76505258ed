"""Describes each item to PGMWN's weight nets (Eq. 2-6). All of it is detached from the model."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pgmwn_fast.ops import nearest_category_distance


class ItemFeatures(NamedTuple):
    item: Tensor
    """[N, D] the item's embedding."""
    category: Tensor
    """[N, D] the embedding of its given category."""
    target: Tensor
    """[N] the index of that category."""
    frequency: Tensor
    """[N] the number of training rows in that category."""
    distance: Tensor
    """[N] how far the item lies from that category."""
    neighbour_distance: Tensor
    """[N] how far that category lies from the nearest other one."""
    has_soft_label: Tensor | None = None
    """[N] if set, the loss has a second term, on the model's own label, for the rows that are True."""
    is_trusted: Tensor | None = None
    """[N] if set, the rows that are True get a weight of at least 1."""

    def floor_trusted(self, weights: Tensor) -> Tensor:
        """Raises the weight of each trusted row to at least 1."""
        return weights if self.is_trusted is None else weights.where(~self.is_trusted | (weights > 1), 1)


@torch.no_grad()
def describe_items(
    items: Tensor, categories: Tensor, target: Tensor, class_counts: Tensor, distance: Tensor | None = None
) -> ItemFeatures:
    """Returns the features of `items` [N, D], given one embedding per category [C, D], such as a linear head's weight.

    `distance` defaults to Eq. 3: minus the cosine of an item and its category.
    """
    dtype = torch.promote_types(categories.dtype, torch.float32)
    items, categories = items.detach().to(dtype), categories.detach().to(dtype)
    with torch.autocast(items.device.type, enabled=False):
        own = categories[target]
        if distance is None:
            distance = -F.cosine_similarity(items, own)
        neighbour_distance, _ = nearest_category_distance(categories, rows=target)
    frequency = class_counts[target].to(dtype)
    return ItemFeatures(items, own, target, frequency, distance.detach().to(dtype), neighbour_distance)
