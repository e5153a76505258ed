"""Maps a model's categories to the user's own labels: text in any of its spellings, or numbers."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from pgmwn_fast.data.io.cells import cell_text
from pgmwn_fast.data.labels import category_indices
from pgmwn_fast.data.relevance import label_gains
from pgmwn_fast.data.texts import Texts
from pgmwn_fast.errors import UserError
from pgmwn_fast.estimator.inputs import as_label_of, new_categories_of, one_or_many, plain_value, texts_of
from pgmwn_fast.inference.predictor import Predictor
from pgmwn_fast.models import extending


class TypedPredictor(NamedTuple):
    predictor: Predictor
    classes: np.ndarray
    class_of: np.ndarray
    """For each of the model's categories, an index into `classes`."""

    @classmethod
    def of(
        cls, predictor: Predictor, classes: np.ndarray, labels: list[Any], targets: np.ndarray
    ) -> "TypedPredictor":
        """Makes each category answer as its commonest label. `targets` has the category of each of `labels`."""
        index_of = {label: index for index, label in enumerate(classes.tolist())}
        class_of = np.empty(len(predictor.card.categories), dtype=np.int64)
        counts = Counter(zip(targets.tolist(), labels, strict=True))
        for (category, label), _ in reversed(counts.most_common()):
            if category < len(class_of):  # reviews may have emptied a category
                class_of[category] = index_of[label]
        return cls(predictor, classes, class_of)

    def texts(self, X: Any) -> Texts:
        return texts_of(X, self.predictor.card.reading)[0]

    def labels(self, categories: np.ndarray) -> np.ndarray:
        return self.classes[self.class_of[categories]]

    def gains(self, given: Mapping[Any, float] | None) -> list[float] | None:
        """Returns each category's gain, if the model ranks pairs."""
        card = self.predictor.card
        if not card.reading.has_queries:
            if given:
                raise UserError('gains are for a model of task="relevance"')
            return None
        return label_gains(
            card.categories, [f"{cell_text(label)}={gain}" for label, gain in (given or {}).items()]
        )

    def with_added(self, categories: Any, descriptions: Mapping[Any, str]) -> "TypedPredictor":
        predictor, classes, class_of = self
        new = new_categories_of(categories, predictor.card.reading)
        grown = extending.with_added(
            predictor.model,
            [(cell_text(label).strip(), titles) for label, titles in new],
            {cell_text(label): str(text) for label, text in descriptions.items()},
        )
        labels = [*classes.tolist(), *(as_label_of(classes, label) for label, _ in new)]
        if len(set(labels)) < len(labels):
            raise UserError(f"the category {Counter(labels).most_common(1)[0][0]!r} would occur twice")
        dtype = object if classes.dtype == object else None
        all_classes, index = np.unique(np.array(labels, dtype), return_inverse=True)
        class_of = np.concatenate([index[class_of], index[len(classes) :]])
        return TypedPredictor(Predictor(grown), all_classes, class_of)

    def without(self, categories: Any) -> "TypedPredictor":
        predictor, classes, class_of = self
        names = [cell_text(plain_value(name)) for name in one_or_many(categories)]
        smaller, before = extending.without(predictor.model, names), predictor.card.categories
        kept = category_indices(smaller.card.categories, before)
        gone = np.setdiff1d(np.arange(len(before)), kept)
        is_gone = np.isin(category_indices(list(map(cell_text, classes.tolist())), before), gone)
        is_gone[class_of[gone]] = True
        return TypedPredictor(Predictor(smaller), classes[~is_gone], np.cumsum(~is_gone)[class_of[kept]] - 1)
