"""Classifiers that score an item against the encoded category names."""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pgmwn_fast.data.tokens import MARKS
from pgmwn_fast.meta import tape
from pgmwn_fast.meta.rows import RegularRows
from pgmwn_fast.meta.weight_nets import xavier_linear


class Scores(NamedTuple):
    scores: Tensor
    """[N, C]."""
    items: Tensor
    """[N, D]."""
    categories: Tensor
    """[C, D], in the space of `items`."""


class Head(nn.Module, ABC):
    scale: ClassVar[float] = 1.0
    """Logits are this times the scores."""
    max_margin: ClassVar[float] = 0.5
    """LDAM's margin for the rarest category, taken off the score."""
    names: Tensor
    """[C, D] the category names as last encoded."""
    shift: Tensor
    """[C] added to the logits for prediction, never for training."""
    mark_table: Tensor | None
    """[MARKS, D] for the encoder to add to its word embeddings. `transformers` has no place to save it."""

    def __init__(self, categories: int, width: int) -> None:
        super().__init__()
        self.register_buffer("names", torch.zeros(categories, width))
        self.register_buffer("shift", torch.zeros(categories))
        self.register_parameter("mark_table", None)

    @abstractmethod
    def forward(self, items: Tensor, names: Tensor, rows: RegularRows) -> Scores:
        """`items` [N, D] and `names` [C, D] come from the encoder. `rows` gives each item's sample."""


class CosineHead(Head):
    """The cosine to a table: each category's encoded name plus a learned offset."""

    scale = 20.0
    max_margin = 0.1

    def __init__(self, categories: int, width: int) -> None:
        super().__init__(categories, width)
        self.offsets = nn.Parameter(torch.zeros(categories, width))

    def forward(self, items: Tensor, names: Tensor, rows: RegularRows) -> Scores:
        table = F.normalize(F.normalize(names) + self.offsets)
        return Scores(tape.linear(F.normalize(items), table, None, rows), items, table)


class PaperHead(Head):
    """Eq. 16-17: the dot product after two layers that items and categories share."""

    def __init__(self, categories: int, width: int) -> None:
        super().__init__(categories, width)
        self.first = xavier_linear(width, width)
        self.second = xavier_linear(width, width)

    def _transform(self, vectors: Tensor, rows: RegularRows | None) -> Tensor:
        for layer in (self.first, self.second):
            vectors = tape.linear(vectors, layer.weight, layer.bias, rows).relu()
        return vectors

    def forward(self, items: Tensor, names: Tensor, rows: RegularRows) -> Scores:
        scores = tape.linear(self._transform(items, rows), self._transform(names, None), None, rows)
        return Scores(scores, items, names)


class MlpHead(PaperHead):
    """The three layers of the paper's baselines. It does not read the names."""

    def __init__(self, categories: int, width: int) -> None:
        super().__init__(categories, width)
        self.last = xavier_linear(width, categories)

    def forward(self, items: Tensor, names: Tensor, rows: RegularRows) -> Scores:
        hidden = self._transform(items, rows)
        return Scores(tape.linear(hidden, self.last.weight, self.last.bias, rows), hidden, self.last.weight)


class LinearHead(Head):
    """One layer, as in MetaSoul. It does not read the names."""

    def __init__(self, categories: int, width: int) -> None:
        super().__init__(categories, width)
        self.last = nn.Linear(width, categories)

    def forward(self, items: Tensor, names: Tensor, rows: RegularRows) -> Scores:
        return Scores(tape.linear(items, self.last.weight, self.last.bias, rows), items, self.last.weight)


class PairHead(LinearHead):
    """It also tells the encoder which tokens the query and the product share, which takes many pairs to learn."""

    def __init__(self, categories: int, width: int) -> None:
        super().__init__(categories, width)
        self.mark_table = nn.Parameter(torch.zeros(MARKS, width))


HEADS: dict[str, type[Head]] = {
    "cosine": CosineHead,
    "paper": PaperHead,
    "mlp": MlpHead,
    "linear": LinearHead,
    "pair": PairHead,
}
