"""A model whose categories answer as the user's own labels: text in any of its spellings, or numbers."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from pgmwn_fast.data.cells import cell_text
from pgmwn_fast.data.labels import category_indices
from pgmwn_fast.errors import UserError
from pgmwn_fast.models.saved import TrainedModel
from pgmwn_fast.python_data import as_label_of, new_categories_of, one_or_many, plain_value, titles_of
from pgmwn_fast.tasks import extending

_CHUNK_ROWS = 1024


class TypedModel(NamedTuple):
    model: TrainedModel
    classes: np.ndarray
    class_of: np.ndarray
    """For each of the model's categories, an index into `classes`."""

    def top_categories(self, titles: list[str], count: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Probabilities and class indices, [n, count] each, a chunk at a time. There is at least one chunk."""
        for start in range(0, len(titles) or 1, _CHUNK_ROWS):
            tokens = self.model.tokenize(titles[start : start + _CHUNK_ROWS])
            probabilities, categories = self.model.top_categories(tokens, count)
            yield probabilities.numpy(), self.class_of[categories.numpy()]

    def titles(self, X: Any) -> list[str]:
        return titles_of(X, self.model.card.reading)[0]

    def with_added(self, categories: Any, descriptions: Mapping[Any, str]) -> "TypedModel":
        model, classes, class_of = self
        new = new_categories_of(categories, model.card.reading)
        grown = extending.with_added(
            model,
            [(cell_text(label).strip(), titles) for label, titles in new],
            {cell_text(label): str(text) for label, text in descriptions.items()},
        )
        labels = [*classes.tolist(), *(as_label_of(classes, label) for label, _ in new)]
        if len(set(labels)) < len(labels):
            raise UserError(f"the category {Counter(labels).most_common(1)[0][0]!r} would occur twice")
        every, index = np.unique(
            np.array(labels, object if classes.dtype == object else None), return_inverse=True
        )
        return TypedModel(grown, every, np.concatenate([index[class_of], index[len(classes) :]]))

    def without(self, categories: Any) -> "TypedModel":
        model, classes, class_of = self
        smaller = extending.without(model, [cell_text(plain_value(name)) for name in one_or_many(categories)])
        kept = category_indices(smaller.card.categories, model.card.categories)
        gone = np.setdiff1d(np.arange(len(class_of)), kept)
        is_gone = np.isin(
            category_indices(list(map(cell_text, classes.tolist())), model.card.categories), gone
        )
        is_gone[class_of[gone]] = True
        return TypedModel(smaller, classes[~is_gone], np.cumsum(~is_gone)[class_of[kept]] - 1)
