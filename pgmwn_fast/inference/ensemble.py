"""Averages the probabilities of several models, as in section 3.4 of MetaSoul."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from pgmwn_fast.data.columns import plain_name
from pgmwn_fast.data.labels import category_indices
from pgmwn_fast.data.relevance import in_one_spelling
from pgmwn_fast.data.texts import Texts
from pgmwn_fast.errors import UserError
from pgmwn_fast.inference.predictor import Predictor, Rows
from pgmwn_fast.models.saved import ModelCard

_EVERY_LOCALE = "all"


class Ensemble(Predictor):
    """A predictor of texts. The first member's labels and its way of reading files serve for all."""

    def __init__(
        self,
        members: Sequence[Predictor],
        weights: Sequence[float] | None = None,
        locales: Sequence[str] | None = None,
    ) -> None:
        """Checks that the members fit together. Each of `locales` is "all", or a list with commas between."""
        for option, values in (("--weights", weights), ("--locales", locales)):
            if values is not None and len(values) != len(members):
                raise UserError(f"{option} takes one value per --model: {len(members)}, not {len(values)}")
        if not all(0 < weight < math.inf for weight in weights or ()):
            raise UserError(f"--weights must be above 0, not {weights}")
        super().__init__(members[0].model)
        self._members, self._weights = members, weights or [1.0] * len(members)
        self._locales = [
            {name.strip() for name in text.casefold().split(",")}
            for text in locales or [_EVERY_LOCALE] * len(members)
        ]
        self._columns = [
            _label_columns(member.card, self.card, number) for number, member in enumerate(members, 1)
        ]

    @property
    def confidence_limits(self) -> Mapping[str, float]:
        return self._members[0].confidence_limits

    @property
    def parent_limits(self) -> Mapping[str, float]:
        return self._members[0].parent_limits

    def chunk_probabilities(self, chunk: Rows) -> Tensor:
        assert isinstance(chunk, Texts), "each member has its own tokenizer"
        sums, totals = torch.zeros(len(chunk), len(self.card.categories)), torch.zeros(len(chunk), 1)
        for member, weight, locales, columns in zip(
            self._members, self._weights, self._locales, self._columns, strict=True
        ):
            rows = _rows_in(chunk, locales)
            if rows:
                probabilities = member.chunk_probabilities(chunk.select(rows))
                sums[torch.tensor(rows)[:, None], columns] += weight * probabilities
                totals[rows] += weight
        if not totals.all():
            assert chunk.locales is not None
            lacking = chunk.locales[int(totals.argmin())]
            raise UserError(f"no model has the locale {lacking!r}: add it to --locales")
        return sums.div_(totals)


def _rows_in(texts: Texts, locales: set[str]) -> list[int]:
    if _EVERY_LOCALE in locales:
        return list(range(len(texts)))
    if texts.locales is None:
        raise UserError("--locales needs a column 'product_locale' or 'locale' in --data")
    return [row for row, locale in enumerate(texts.locales) if locale in locales]


def _label_columns(card: ModelCard, first: ModelCard, number: int) -> Tensor:
    """Finds each label of member `number` among the first member's, and refuses a member that does not fit."""
    if card.reading.has_queries != first.reading.has_queries:
        raise UserError(f"model {number} was trained for another --task than model 1")
    labels = (
        in_one_spelling(card.categories, first.categories) if card.reading.has_queries else card.categories
    )
    columns, size = category_indices(labels, first.categories), len(first.categories)
    differing = [label for label, column in zip(labels, columns, strict=True) if column >= size]
    differing += [first.categories[column] for column in np.setdiff1d(range(size), columns)]
    if differing:
        raise UserError(f"models 1 and {number} have different labels: only one has {differing[0]!r}")
    readings = card.reading, first.reading
    text_columns = {tuple(map(plain_name, reading.text_columns)) for reading in readings}
    named_by_user = {
        tuple(plain_name(name) for name in reading.text_columns if name not in reading.found_by_name)
        for reading in readings
    }
    if len(text_columns) > 1 and len(named_by_user) > 1:
        raise UserError(f"models 1 and {number} were trained on different text columns")
    return torch.from_numpy(columns)
