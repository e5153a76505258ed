"""One saved model or several, whose probabilities are averaged as in section 3.4 of MetaSoul."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from pgmwn_fast.data.columns import plain_name
from pgmwn_fast.data.labels import category_indices
from pgmwn_fast.data.relevance import in_one_spelling
from pgmwn_fast.data.texts import Texts
from pgmwn_fast.errors import UserError
from pgmwn_fast.models.saved import ModelCard, TrainedModel
from pgmwn_fast.training.hardware import choose_device, mixed_precision

_EVERY_LOCALE = "all"
_CHUNK_PROBABILITIES = 2**22
_CHUNK_ROWS = 4096


def open_model(folder: Path, device_name: str | None, amp: bool) -> TrainedModel:
    device = choose_device(device_name)
    model = TrainedModel.load(folder, device)
    model.classifier.precision = mixed_precision(device) if amp else None
    return model


class Ensemble:
    def __init__(
        self,
        models: Sequence[TrainedModel],
        weights: Sequence[float] | None = None,
        locales: Sequence[str] | None = None,
    ) -> None:
        """Each of `locales` is "all", or those of its model with commas between."""
        for option, values in (("--weights", weights), ("--locales", locales)):
            if values is not None and len(values) != len(models):
                raise UserError(f"{option} takes one value per --model: {len(models)}, not {len(values)}")
        if not all(0 < weight < math.inf for weight in weights or ()):
            raise UserError(f"--weights must be above 0, not {weights}")
        self._models, self._weights = models, weights or [1.0] * len(models)
        self._locales = [
            {name.strip() for name in text.casefold().split(",")}
            for text in locales or [_EVERY_LOCALE] * len(models)
        ]
        self.card = models[0].card
        """Its labels and its way of reading files serve for all."""
        self._places = [
            _places_of_labels(model.card, self.card, number) for number, model in enumerate(models, 1)
        ]

    def probabilities(self, texts: Texts) -> Iterator[Tensor]:
        """[rows, labels], for one chunk of rows after another."""
        labels, size = len(self.card.categories), len(texts.titles)
        step = min(max(_CHUNK_PROBABILITIES // labels, 64), _CHUNK_ROWS)
        for start in range(0, size, step):
            chunk = texts.select(range(start, min(start + step, size)))
            sums, totals = torch.zeros(len(chunk.titles), labels), torch.zeros(len(chunk.titles), 1)
            for model, weight, locales, places in zip(
                self._models, self._weights, self._locales, self._places, strict=True
            ):
                rows = torch.from_numpy(_rows_in(chunk, locales))
                part = chunk.select(rows.tolist())
                for batch, probabilities in model.probabilities(model.tokenize(part.titles, part.queries)):
                    sums[rows[batch, None], places] += weight * probabilities.cpu()
                totals[rows] += weight
            if not totals.all():
                assert chunk.locales is not None
                raise UserError(
                    f"no model has the locale {chunk.locales[int(totals.argmin())]!r}: add it to --locales"
                )
            yield sums.div_(totals)


def _rows_in(texts: Texts, locales: set[str]) -> np.ndarray:
    if _EVERY_LOCALE in locales:
        return np.arange(len(texts.titles))
    if texts.locales is None:
        raise UserError("--locales needs a column 'product_locale' or 'locale' in --data")
    return np.flatnonzero([locale in locales for locale in texts.locales])


def _places_of_labels(card: ModelCard, first: ModelCard, number: int) -> Tensor:
    if card.reading.has_queries != first.reading.has_queries:
        raise UserError(f"model {number} was trained for another --task than model 1")
    labels = (
        in_one_spelling(card.categories, first.categories) if card.reading.has_queries else card.categories
    )
    places = category_indices(labels, first.categories)
    own = [label for label, place in zip(labels, places, strict=True) if place >= len(first.categories)]
    if differing := own or [
        first.categories[place] for place in np.setdiff1d(range(len(first.categories)), places)
    ]:
        raise UserError(f"models 1 and {number} have different labels: only one has {differing[0]!r}")
    readings = card.reading, first.reading
    columns = {tuple(map(plain_name, reading.text_columns)) for reading in readings}
    named_by_user = {
        tuple(plain_name(name) for name in reading.text_columns if name not in reading.found_by_name)
        for reading in readings
    }
    if len(columns) > 1 and len(named_by_user) > 1:
        raise UserError(f"models 1 and {number} were trained on different text columns")
    return torch.from_numpy(places)
