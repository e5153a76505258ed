"""Classifiers that score an item against the encoded category names."""

from abc import ABC, abstractmethod
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pgmwn_fast.meta import tape
from pgmwn_fast.meta.rows import RegularRows
from pgmwn_fast.meta.weight_nets import xavier_linear


class Head(nn.Module, ABC):
    scale: ClassVar[float]
    """Logits are this times the scores."""
    names: Tensor
    """[C, D] the category names as last encoded."""
    shift: Tensor
    """[C] added to the logits for prediction, never for training."""

    def __init__(self, categories: int, width: int) -> None:
        super().__init__()
        self.register_buffer("names", torch.zeros(categories, width))
        self.register_buffer("shift", torch.zeros(categories))

    @abstractmethod
    def forward(self, items: Tensor, names: Tensor) -> tuple[Tensor, Tensor]:
        """The scores [N, C], and the categories [C, D] in the items' space."""


class CosineHead(Head):
    """The cosine to a table: each category's encoded name plus a learned offset."""

    scale = 20.0

    def __init__(self, categories: int, width: int) -> None:
        super().__init__(categories, width)
        self.offsets = nn.Parameter(torch.zeros(categories, width))

    def forward(self, items: Tensor, names: Tensor) -> tuple[Tensor, Tensor]:
        table = F.normalize(F.normalize(names) + self.offsets)
        return tape.linear(F.normalize(items), table, None, RegularRows(0, len(items))), table


class PaperHead(Head):
    """Eq. 16-17: the dot product after two layers that items and categories share."""

    scale = 1.0

    def __init__(self, categories: int, width: int) -> None:
        super().__init__(categories, width)
        self.first = xavier_linear(width, width)
        self.second = xavier_linear(width, width)

    def _transform(self, vectors: Tensor, rows: RegularRows | None) -> Tensor:
        for layer in (self.first, self.second):
            vectors = tape.linear(vectors, layer.weight, layer.bias, rows).relu()
        return vectors

    def forward(self, items: Tensor, names: Tensor) -> tuple[Tensor, Tensor]:
        rows = RegularRows(0, len(items))
        return tape.linear(self._transform(items, rows), self._transform(names, None), None, rows), names


HEADS: dict[str, type[Head]] = {"cosine": CosineHead, "paper": PaperHead}
