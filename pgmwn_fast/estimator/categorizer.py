"""Wraps the commands' training and prediction as a scikit-learn classifier."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, make_dataclass
from os import PathLike, fspath
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Lock
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from pgmwn_fast.config import DEFAULTS, OPTIONS, TYPES, TrainConfig
from pgmwn_fast.data.catalogue import Catalogue, catalogue_of
from pgmwn_fast.data.corrections import with_reviews
from pgmwn_fast.data.io.cells import cell_text
from pgmwn_fast.data.io.disk import writing_to
from pgmwn_fast.data.io.outputs import output_file, output_folder, refuse_saved_model
from pgmwn_fast.data.labels import category_indices, category_names
from pgmwn_fast.data.reading import Reading
from pgmwn_fast.data.splits import label_targets
from pgmwn_fast.data.splitting import Inputs
from pgmwn_fast.errors import UserError
from pgmwn_fast.estimator.inputs import (
    check_columns,
    classes_of,
    labels_of,
    plain_value,
    reviews_of,
    texts_of,
)
from pgmwn_fast.estimator.tables import Scores, frame_of
from pgmwn_fast.estimator.typed_labels import TypedPredictor
from pgmwn_fast.inference.acceptance import acceptance, review_limit
from pgmwn_fast.inference.back_off import parent_limit
from pgmwn_fast.inference.evaluation import category_scores, evaluate
from pgmwn_fast.inference.predictor import Predictor
from pgmwn_fast.models.saved import ModelCard
from pgmwn_fast.pipeline import fitting, writers
from pgmwn_fast.pipeline.predicting import AnswerColumns
from pgmwn_fast.pipeline.result import TrainResult
from pgmwn_fast.pipeline.resumable import fit_with_checkpoints
from pgmwn_fast.pipeline.reviewing import ReviewQueue, suggestions_table

_FILE = "categorizer.json"
# So that a thread that predicts sees the categories before a change or after it, never a mix.
_SWAPPING = Lock()

# scikit-learn reads the parameters from the signature of `__init__`, which a dataclass writes from its fields.
_OPTION_NAMES = [name for name, option in OPTIONS.items() if option.python]
_Options: Any = make_dataclass(
    "_Options",
    [(name, TYPES[name], field(default=DEFAULTS[name], kw_only=name != "encoder")) for name in _OPTION_NAMES],
    repr=False,
    eq=False,
)


@dataclass(repr=False, eq=False, kw_only=True)
class Categorizer(ClassifierMixin, BaseEstimator, _Options):
    """Puts product titles into categories, and finds the training labels that look wrong.

    With `task="relevance"`, it labels pairs of a query and a product instead.

    The parameters are options of `train`, where None means that option's default, and these:

    Args:
        text_columns: the name or names of a DataFrame's columns to read. By default, one with a usual name.
        descriptions: what each label means, for labels that are codes.
        random_state: the seed. None draws one.
        verbose: show a progress bar.

    Attributes:
        classes_: the labels, sorted, in the type in which they were given.
        metrics_: what `metrics.json` holds.
        audit_: the columns of `label_audit.csv`, as arrays.
        review_queue_, label_groups_, unlabelled_: the CSV files of those names, as DataFrames.
        card_: what `model.json` holds.
    """

    text_columns: str | Sequence[str] | None = None
    descriptions: Mapping[Any, str] | None = None
    random_state: int | np.random.RandomState | None = 0
    verbose: bool = False

    def fit(
        self,
        X: Any,
        y: Any,
        *,
        valid: tuple[Any, Any] | None = None,
        test: tuple[Any, Any] | None = None,
        trusted: tuple[Any, Any] | None = None,
        groups: Any = None,
        corrections: Any = None,
        checkpoints: str | PathLike[str] | None = None,
    ) -> Self:
        """Trains a model. `valid`, `test` and `trusted` are pairs (X, y), as the command's other files are.

        Without `valid`, rows are held out for the scores, as the command does, and are learned after that. Those of
        one of `groups` stay together. `corrections` is a `review_queue_` with reviews filled in. With a folder for
        `checkpoints`, the same call goes on from where an earlier one was stopped.
        """
        parameters = self._plain_parameters()
        config = self._config(parameters)
        reading = Reading(
            tuple(parameters["text_columns"] or ()),
            descriptions=parameters["descriptions"] or {},
            has_queries=config.task == "relevance",
            query_column=config.query_column,
        )
        texts, reading = texts_of(X, reading)
        labels = labels_of(y)
        data = catalogue_of(texts, labels, reading, None if groups is None else labels_of(groups, "groups"))
        check_columns(X, data)
        used_labels = [labels[number - 1] for number in data.row_numbers]
        classes = classes_of(used_labels, y)
        others = [
            _read_like(data.reading, category_names(data.labels), *pair) if pair else None
            for pair in (valid, test, trusted)
        ]
        inputs = Inputs(data if corrections is None else with_reviews(data, reviews_of(corrections)), *others)
        if checkpoints is None:
            result = fitting.fit(config, inputs)
        else:
            result = fit_with_checkpoints(config, inputs, Path(checkpoints))
        targets = category_indices(data.labels, result.predictor.card.categories)
        typed = TypedPredictor.of(result.predictor, classes, used_labels, targets)
        return self._become(typed, result)

    def predict(self, X: Any) -> np.ndarray:
        typed = self._typed()
        return typed.labels(typed.predictor.answers(typed.texts(X)).categories)

    def predict_proba(self, X: Any) -> np.ndarray:
        """Returns the probabilities [n, classes], in the order of `classes_`."""
        typed = self._typed()
        texts = typed.texts(X)
        probabilities = np.zeros((len(texts), len(typed.classes)))
        for rows, chunk in typed.predictor.probabilities(texts):
            probabilities[rows, typed.class_of] = chunk.numpy()
        probabilities /= probabilities.sum(1, keepdims=True)  # float32's sums are too rough for scikit-learn
        return probabilities

    def categorize(
        self,
        X: Any,
        min_precision: float | None = None,
        *,
        back_off: bool = False,
        top_k: int = 1,
        gains: Mapping[Any, float] | None = None,
    ) -> dict[str, np.ndarray]:
        """Returns the columns that the `predict` command adds under these options.

        A row with no text gets None and NaN.
        """
        typed = self._typed()
        predictor, limit, of_parents = typed.predictor, None, None
        if top_k < 1:
            raise UserError(f"top_k must be at least 1, not {top_k}")
        if min_precision is not None:
            limit = review_limit(predictor.confidence_limits, min_precision)
            of_parents = parent_limit(predictor.parent_limits, min_precision) if back_off else None
        elif back_off:
            raise UserError("back_off needs min_precision")
        answers = AnswerColumns(predictor, top_k, typed.gains(gains), limit, of_parents)
        return answers.arrays(typed.texts(X), typed.classes[typed.class_of].astype(object))

    def evaluate(
        self, X: Any, y: Any, min_precision: float | None = None, *, gains: Mapping[Any, float] | None = None
    ) -> Scores:
        """Scores the model on labelled rows, as the `evaluate` command does."""
        typed = self._typed()
        predictor, card = typed.predictor, typed.predictor.card
        limit = None if min_precision is None else review_limit(predictor.confidence_limits, min_precision)
        data = _read_like(card.reading, card.categories, X, y)
        found = evaluate(predictor, data, label_targets(data, card.categories, "X"), typed.gains(gains))
        if limit is not None and min_precision is not None:
            found.metrics["acceptance"] = acceptance(limit, min_precision, found.predictions)
        return Scores(found.metrics, frame_of(*category_scores(found, None), typed))

    def export(self, folder: str | PathLike[str], overwrite: bool = False) -> None:
        """Writes the model as ONNX, as the `export` command does."""
        from pgmwn_fast.inference.onnx_export import export_onnx

        model = self._typed().predictor.model
        refuse_saved_model(Path(folder))
        with (
            TemporaryDirectory() as saved,
            writing_to(Path(folder)),
            output_folder(Path(folder), overwrite) as staging,
        ):
            model.save(Path(saved))  # the export changes its model, which other threads may be using
            export_onnx(Path(saved), staging)

    def add_categories(
        self, categories: Mapping[Any, Any] | Iterable[Any], descriptions: Mapping[Any, str] | None = None
    ) -> Self:
        """Adds categories from `{name: [titles]}` or a list of names, with no training. No saved folder changes.

        `descriptions` say what the new labels mean, if they are codes.
        """
        return self._become(self._typed().with_added(categories, descriptions or {}))

    def remove_categories(self, categories: Iterable[Any]) -> Self:
        """Removes categories, whose products then go to the next best. No saved folder changes."""
        return self._become(self._typed().without(categories))

    @property
    def card_(self) -> ModelCard:
        return self._typed().predictor.card

    @property
    def metrics_(self) -> dict[str, Any]:
        return self._required_result().metrics

    @property
    def audit_(self) -> dict[str, np.ndarray]:
        result, typed = self._required_result(), self._typed()
        data, audit = result.splits.data, result.audit
        columns = {
            "row": np.array(data.catalogue.row_numbers),
            **({"query": np.array(data.catalogue.queries, dtype=object)} if data.catalogue.queries else {}),
            "title": np.array(data.catalogue.titles, dtype=object),
            "category": typed.labels(data.targets),
            "weight": audit.weights,
            "suspicion": audit.suspicions,
            "suggested_category": typed.labels(audit.suggestions),
        }
        order = audit.most_suspect_first()
        return {name: column[order] for name, column in columns.items()}

    @property
    def review_queue_(self) -> pd.DataFrame:
        return frame_of(*ReviewQueue(self._required_result()).table(), self._typed())

    @property
    def label_groups_(self) -> pd.DataFrame:
        return frame_of(*writers.groups_table(writers.findings_of(self._required_result())), self._typed())

    @property
    def unlabelled_(self) -> pd.DataFrame:
        return frame_of(*suggestions_table(self._required_result()), self._typed())

    def write_report(self, path: str | PathLike[str], overwrite: bool = False) -> None:
        result = self._required_result()
        with output_file(Path(path), overwrite) as staged:
            writers.write_report(staged, result)

    def save(self, folder: str | PathLike[str], overwrite: bool = False) -> None:
        """Writes a folder that the commands open. After `fit`, it has the metrics, the audit and the report too."""
        predictor, classes, class_of = self._typed()
        own = {
            "parameters": self._plain_parameters(),
            "categories": list(predictor.card.categories),
            "classes": classes.tolist(),
            "dtype": classes.dtype.str,
            "class_of": class_of.tolist(),
        }
        with writing_to(Path(folder)), output_folder(Path(folder), overwrite) as staging:
            if self._result is None:
                predictor.model.save(staging)
            else:
                writers.write_result(staging, self._result)
            (staging / _FILE).write_text(json.dumps(own, indent=2) + "\n", encoding="utf-8")

    @classmethod
    def load(
        cls,
        folder: str | PathLike[str],
        device: str | None = None,
        amp: bool | None = None,
        fast: bool = False,
    ) -> Self:
        """Opens what `save` or a command wrote. `amp` is by default as it was saved, or off.

        With `fast`, it answers as `predict --fast` does.
        """
        path = Path(folder, _FILE)
        try:
            own = json.loads(path.read_bytes()) if path.exists() else {"parameters": {}, "categories": None}
            loaded = cls(**own["parameters"] | {"device": device})
            if amp is not None:
                loaded.amp = amp
            predictor = Predictor.load(Path(folder), device, loaded.amp, fast)
            if predictor.card.reading.has_queries:
                loaded.task = "relevance"
            categories = list(predictor.card.categories)
            if own["categories"] == categories:
                classes, class_of = np.array(own["classes"], own["dtype"]), np.array(own["class_of"])
            else:  # a command wrote the folder, or has replaced the model that the file describes
                classes, class_of = np.unique(np.array(categories, object), return_inverse=True)
        except UserError:
            raise
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{path} is damaged: {type(error).__name__}: {error}") from error
        return loaded._become(TypedPredictor(predictor, classes, class_of))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.string = tags.input_tags.one_d_array = tags.input_tags.allow_nan = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "classes_")

    def _plain_parameters(self) -> dict[str, Any]:
        """Returns the parameters as JSON values. A grid search gives NumPy's numbers, and a user may give paths."""
        values = {
            name: fspath(value) if isinstance(value, PathLike) else plain_value(value)
            for name, value in self.get_params().items()
        }
        columns, descriptions = self.text_columns, self.descriptions
        if columns is not None:
            values["text_columns"] = [columns] if isinstance(columns, str) else list(map(str, columns))
        if descriptions is not None:
            values["descriptions"] = {cell_text(label): str(text) for label, text in descriptions.items()}
        if self.device is not None:
            values["device"] = str(self.device)
        if not isinstance(values["random_state"], int):
            values["random_state"] = None
        return values

    def _config(self, parameters: dict[str, Any]) -> TrainConfig:
        options = {name: parameters[name] for name in _OPTION_NAMES}
        for name, value in options.items():
            if value is not None and TYPES[name] == Path | None:
                options[name] = Path(value)
        seed = parameters["random_state"]
        if seed is None:
            seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        return TrainConfig(**options, seed=seed, show_progress=self.verbose)

    def _required_result(self) -> TrainResult:
        check_is_fitted(self)
        if self._result is None:
            raise AttributeError(
                "a loaded or changed model has no run: its metrics, audit and report are in the folder it was saved to"
            )
        return self._result

    def _typed(self) -> TypedPredictor:
        check_is_fitted(self)
        with _SWAPPING:
            return TypedPredictor(self._predictor, self.classes_, self._class_of)

    def _become(self, typed: TypedPredictor, result: TrainResult | None = None) -> Self:
        with _SWAPPING:
            self._result = result
            self._predictor, self.classes_, self._class_of = typed
        return self


def _read_like(reading: Reading, categories: Sequence[str], X: Any, y: Any) -> Catalogue:
    """Reads labelled rows as the training rows were read."""
    return catalogue_of(texts_of(X, reading)[0], labels_of(y), reading, known=categories)
