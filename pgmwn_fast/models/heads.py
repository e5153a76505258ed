"""Classifiers that score an item against the encoded category names."""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pgmwn_fast.data.tokens import MARKS
from pgmwn_fast.meta import tape
from pgmwn_fast.meta.tape.rows import RegularRows
from pgmwn_fast.meta.weight_nets import xavier_linear
from pgmwn_fast.ops._encoder.embeddings import unit_rows
from pgmwn_fast.ops.dispatch import LAYERS, has_triton

_BY_CATEGORY = {"names", "shift", "offsets", "last.weight", "last.bias"}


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

    def with_categories(self, places: Tensor) -> Self:
        """Returns a copy whose category i is this one's `places[i]`, or untrained if that is past the last."""
        head = type(self)(len(places), self.names.shape[1]).to(self.names)
        state, untrained, is_known = self.state_dict(), head.state_dict(), places < len(self.names)
        for name in state.keys() & _BY_CATEGORY:
            untrained[name][is_known] = state[name][places[is_known]]
            state[name] = untrained[name]
        head.load_state_dict(state)
        return head.train(self.training)

    @abstractmethod
    def forward(self, items: Tensor, names: Tensor, rows: RegularRows | None) -> Scores:
        """`items` [N, D] and `names` [C, D] come from the encoder. `rows` gives each item's sample."""


class CosineHead(Head):
    """The cosine to a table: each category's encoded name plus a learned offset."""

    scale = 20.0
    max_margin = 0.1
    _kept_table: tuple[object, tuple[Tensor, Tensor]] | None = None

    def __init__(self, categories: int, width: int) -> None:
        super().__init__(categories, width)
        self.offsets = nn.Parameter(torch.zeros(categories, width))

    def train(self, mode: bool = True) -> Self:
        self._kept_table = None  # the offsets change through a flat buffer, unseen by their version counter
        return super().train(mode)

    def _table(self, names: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the rows and their inverse lengths."""
        table = self.offsets.addcmul(names, _inverse_lengths(names)[:, None])
        return table, _inverse_lengths(table)

    def _cached_table(self) -> tuple[Tensor, Tensor]:
        """With thousands of categories, making the table takes longer than encoding a title."""
        key = [(part._version, part.data_ptr()) for part in (self.names, self.offsets)]
        kept = self._kept_table
        if kept is None or kept[0] != key:
            kept = self._kept_table = key, self._table(self.names)
        return kept[1]

    def forward(self, items: Tensor, names: Tensor, rows: RegularRows | None) -> Scores:
        is_inference = not (self.training or torch.is_grad_enabled() or torch.compiler.is_compiling())
        if not is_inference and has_triton(LAYERS, items):
            table = self.offsets + unit_rows(names, fused=True)
            return Scores(
                tape.linear(unit_rows(items, fused=True), unit_rows(table, fused=True), None, rows),
                items,
                table,
            )
        # Scaling the scores, and not the table, spares the backward pass most of its [C, D] temporaries.
        table, inverse_lengths = (
            self._cached_table() if is_inference and names is self.names else self._table(names)
        )
        products = tape.linear(F.normalize(items), table, None, rows)
        return Scores(tape.scaled(products, inverse_lengths, rows), items, table)


def _inverse_lengths(table: Tensor) -> Tensor:
    return 1 / torch.linalg.vector_norm(table, dim=1).clamp_min(1e-12)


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

    def forward(self, items: Tensor, names: Tensor, rows: RegularRows | None) -> Scores:
        scores = tape.linear(self._transform(items, rows), self._transform(names, None), None, rows)
        return Scores(scores, items, names)


class MlpHead(PaperHead):
    """The three layers of the paper's baselines. It does not read the names."""

    def __init__(self, categories: int, width: int) -> None:
        super().__init__(categories, width)
        self.last = xavier_linear(width, categories)

    def forward(self, items: Tensor, names: Tensor, rows: RegularRows | None) -> Scores:
        hidden = self._transform(items, rows)
        return Scores(tape.linear(hidden, self.last.weight, self.last.bias, rows), hidden, self.last.weight)


class LinearHead(Head):
    """One layer, as in MetaSoul. It does not read the names."""

    def __init__(self, categories: int, width: int) -> None:
        super().__init__(categories, width)
        self.last = nn.Linear(width, categories)

    def forward(self, items: Tensor, names: Tensor, rows: RegularRows | None) -> Scores:
        return Scores(tape.linear(items, self.last.weight, self.last.bias, rows), items, self.last.weight)


class PairHead(LinearHead):
    """Also tells the encoder which tokens the query and the product share, which would take many pairs to learn."""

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
