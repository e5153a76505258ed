"""The commands' training and prediction as a scikit-learn classifier."""

import json
from argparse import Namespace
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from os import PathLike, fspath
from pathlib import Path
from threading import Lock
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from pgmwn_fast.data.catalogue import Catalogue, catalogue_of, category_names
from pgmwn_fast.data.cells import cell_text
from pgmwn_fast.data.reading import Reading
from pgmwn_fast.data.splitting import Inputs
from pgmwn_fast.data.tokens import has_text
from pgmwn_fast.disk import writing_to
from pgmwn_fast.errors import UserError
from pgmwn_fast.methods.recipes import DEFAULT_METHOD, RECIPES
from pgmwn_fast.models.saved import ModelCard
from pgmwn_fast.python_data import (
    classes_of,
    labels_of,
    plain_value,
    titles_of,
)
from pgmwn_fast.report.acceptance import is_accepted, review_limit
from pgmwn_fast.report.outputs import output_file, output_folder
from pgmwn_fast.report.page import write_report
from pgmwn_fast.settings import Settings
from pgmwn_fast.tasks import fitting
from pgmwn_fast.tasks.ensemble import open_model
from pgmwn_fast.tasks.run import Run
from pgmwn_fast.training_options import settings_from
from pgmwn_fast.typed_labels import TypedModel

_FILE = "categorizer.json"
# So that a thread that predicts sees the categories before a change or after it, never a mix.
_SWAPPING = Lock()


class Categorizer(ClassifierMixin, BaseEstimator):
    """Puts product titles into categories, and finds the training labels that look wrong.

    The parameters are the options of `train`, where None means that option's default, and:

    Args:
        text_columns: the name or names of a DataFrame's columns to read. By default, one with a usual name.
        descriptions: what each label means, for labels that are codes.
        random_state: as `--seed`.
        verbose: show a progress bar.

    Attributes:
        classes_: the labels, sorted, in the type in which they were given.
        metrics_: what `metrics.json` holds.
        audit_: the columns of `label_audit.csv`, as arrays.
        card_: what `model.json` holds.
    """

    def __init__(
        self,
        encoder: str | PathLike[str] | None = None,
        *,
        method: str = DEFAULT_METHOD,
        recipe: str = "default",
        epochs: int | None = None,
        max_steps: int | None = None,
        batch_size: int = Settings.batch_size,
        learning_rate: float | None = None,
        max_tokens: int | None = None,
        meta_every: int | None = None,
        simcse_steps: int | None = None,
        micro_batch_size: int | None = None,
        init_from: str | PathLike[str] | None = None,
        amp: bool = False,
        device: str | None = None,
        text_columns: str | Sequence[str] | None = None,
        descriptions: Mapping[Any, str] | None = None,
        random_state: int | np.random.RandomState | None = 0,
        verbose: bool = False,
    ) -> None:
        self.encoder, self.method, self.recipe = encoder, method, recipe
        self.epochs, self.max_steps, self.batch_size = epochs, max_steps, batch_size
        self.learning_rate, self.max_tokens = learning_rate, max_tokens
        self.meta_every, self.simcse_steps = meta_every, simcse_steps
        self.micro_batch_size, self.init_from = micro_batch_size, init_from
        self.amp, self.device = amp, device
        self.text_columns, self.descriptions = text_columns, descriptions
        self.random_state, self.verbose = random_state, verbose

    def fit(
        self,
        X: Any,
        y: Any,
        *,
        valid: tuple[Any, Any] | None = None,
        test: tuple[Any, Any] | None = None,
        trusted: tuple[Any, Any] | None = None,
        groups: Any = None,
    ) -> Self:
        """`valid`, `test` and `trusted` are pairs (X, y) for `--valid`, `--test` and `--meta-data`.

        Without `valid`, rows are held out as the command does, and those of one of `groups` stay together.
        """
        parameters = self._plain_parameters()
        if self.recipe not in RECIPES:
            raise UserError(f"recipe must be one of {', '.join(RECIPES)}, not {self.recipe!r}")
        if (seed := parameters["random_state"]) is None:
            seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        settings = settings_from(Namespace(**parameters, show_progress=self.verbose), self.method, seed)

        reading = Reading(
            tuple(parameters["text_columns"] or ()), descriptions=parameters["descriptions"] or {}
        )
        (titles, reading), labels = titles_of(X, reading), labels_of(y)
        data = catalogue_of(titles, labels, reading, None if groups is None else labels_of(groups, "groups"))
        labels = [labels[number - 1] for number in data.row_numbers]
        classes = classes_of(labels, y)
        run = fitting.fit(
            Inputs(data, *(pair and _beside(data, *pair) for pair in (valid, test, trusted))), settings
        )

        # Spellings of one label are one category, which answers in the commonest.
        index_of = {label: index for index, label in enumerate(classes.tolist())}
        class_of = np.empty(len(run.model.card.categories), dtype=np.int64)
        for (category, label), _ in reversed(
            Counter(zip(run.findings.targets.tolist(), labels, strict=True)).most_common()
        ):
            class_of[category] = index_of[label]
        return self._become(TypedModel(run.model, classes, class_of), run)

    def predict(self, X: Any) -> np.ndarray:
        fitted = self._fitted()
        return fitted.classes[
            np.concatenate([best[:, 0] for _, best in fitted.top_categories(fitted.titles(X), 1)])
        ]

    def predict_proba(self, X: Any) -> np.ndarray:
        """[n, classes], in the order of `classes_`."""
        fitted, chunks = self._fitted(), []
        for probabilities, classes in fitted.top_categories(fitted.titles(X), len(fitted.class_of)):
            chunks.append(chunk := np.zeros((len(classes), len(fitted.classes))))
            np.put_along_axis(chunk, classes, probabilities, axis=1)
            chunk /= chunk.sum(1, keepdims=True)  # float32's sums are too rough for scikit-learn's checks
        return np.concatenate(chunks)

    def categorize(self, X: Any, min_precision: float | None = None) -> dict[str, np.ndarray]:
        """The columns that the `predict` command adds. A row with no text gets None and a confidence of NaN."""
        fitted = self._fitted()
        titles = fitted.titles(X)
        confidences, best = (
            np.concatenate(part)[:, 0] for part in zip(*fitted.top_categories(titles, 1), strict=True)
        )
        is_read = np.fromiter(map(has_text, titles), dtype=bool)
        columns = {
            "predicted_category": np.where(is_read, fitted.classes[best].astype(object), np.array(None)),
            "confidence": np.where(is_read, confidences, np.nan),
        }
        if min_precision is not None:
            limit = review_limit(fitted.model.card.confidence_limits, min_precision)
            columns["needs_review"] = ~is_accepted(columns["confidence"], limit)
        return columns

    def add_categories(
        self, categories: Mapping[Any, Any] | Iterable[Any], descriptions: Mapping[Any, str] | None = None
    ) -> Self:
        """Takes `{name: [titles]}` or a list of names, and trains nothing. No saved folder changes.

        `descriptions` say what the new labels mean, if they are codes.
        """
        return self._become(self._fitted().with_added(categories, descriptions or {}))

    def remove_categories(self, categories: Iterable[Any]) -> Self:
        """Their products then go to the next best category. No saved folder changes."""
        return self._become(self._fitted().without(categories))

    @property
    def card_(self) -> ModelCard:
        return self._fitted().model.card

    @property
    def metrics_(self) -> dict[str, Any]:
        return self._fitted_run().metrics

    @property
    def audit_(self) -> dict[str, np.ndarray]:
        findings = self._fitted_run().findings
        columns = {
            "row": np.array(findings.data.row_numbers),
            "title": np.array(findings.data.titles, dtype=object),
            "category": self.classes_[self._class_of[findings.targets]],
            "weight": findings.audit.weights,
            "suspicion": findings.audit.suspicions,
            "suggested_category": self.classes_[self._class_of[findings.audit.suggestions]],
        }
        order = np.argsort(-findings.audit.suspicions, kind="stable")
        return {name: column[order] for name, column in columns.items()}

    def write_report(self, path: str | PathLike[str], overwrite: bool = False) -> None:
        run = self._fitted_run()
        with output_file(Path(path), overwrite) as staged:
            write_report(staged, run.findings, run.metrics)

    def save(self, folder: str | PathLike[str], overwrite: bool = False) -> None:
        """Writes a folder that the commands open. After `fit`, it has the metrics, the audit and the report too."""
        model, classes, class_of = self._fitted()
        own = {
            "parameters": self._plain_parameters(),
            "categories": list(model.card.categories),
            "classes": classes.tolist(),
            "dtype": classes.dtype.str,
            "class_of": class_of.tolist(),
        }
        with writing_to(Path(folder)), output_folder(Path(folder), overwrite) as staging:
            (getattr(self, "_run", None) or model).save(staging)
            (staging / _FILE).write_text(json.dumps(own, indent=2) + "\n", encoding="utf-8")

    @classmethod
    def load(cls, folder: str | PathLike[str], device: str | None = None, amp: bool | None = None) -> Self:
        """Opens what `save` or a command wrote. `amp` is by default as it was saved, or off."""
        path = Path(folder, _FILE)
        try:
            own = json.loads(path.read_bytes()) if path.exists() else {"parameters": {}, "categories": None}
            loaded = cls(**own["parameters"] | {"device": device} | ({} if amp is None else {"amp": amp}))
            loaded._model = open_model(Path(folder), device, loaded.amp)
            if loaded._model.card.reading.has_queries:
                raise UserError(f"{folder} is a model of --task relevance: use the predict command")
            categories = list(loaded._model.card.categories)
            if own["categories"] == categories:  # else a later run has replaced the model that it describes
                loaded.classes_, loaded._class_of = (
                    np.array(own["classes"], own["dtype"]),
                    np.array(own["class_of"]),
                )
            else:
                loaded.classes_, loaded._class_of = np.unique(
                    np.array(categories, object), return_inverse=True
                )
        except UserError:
            raise
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{path} is damaged: {type(error).__name__}: {error}") from error
        return loaded

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.string = tags.input_tags.one_d_array = tags.input_tags.allow_nan = True
        return tags

    def _plain_parameters(self) -> dict[str, Any]:
        """As JSON values. A grid search gives NumPy's numbers."""
        values = {name: plain_value(value) for name, value in self.get_params().items()}
        columns, descriptions = self.text_columns, self.descriptions
        if columns is not None:
            values["text_columns"] = [columns] if isinstance(columns, str) else list(map(str, columns))
        if descriptions is not None:
            values["descriptions"] = {cell_text(label): str(text) for label, text in descriptions.items()}
        return values | {
            "encoder": self.encoder and fspath(self.encoder),
            "init_from": self.init_from and fspath(self.init_from),
            "device": self.device and str(self.device),
            "random_state": values["random_state"] if isinstance(values["random_state"], int) else None,
        }

    def _fitted_run(self) -> Run:
        check_is_fitted(self)
        if (run := getattr(self, "_run", None)) is None:
            raise AttributeError(
                "a loaded or changed model has no run: its metrics, audit and report are in the folder it was saved to"
            )
        return run

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "classes_")

    def _fitted(self) -> TypedModel:
        check_is_fitted(self)
        with _SWAPPING:
            return TypedModel(self._model, self.classes_, self._class_of)

    def _become(self, fitted: TypedModel, run: Run | None = None) -> Self:
        with _SWAPPING:
            (self._model, self.classes_, self._class_of), self._run = fitted, run
        return self


def _beside(data: Catalogue, X: Any, y: Any) -> Catalogue:
    """Further rows, read as `data` was."""
    titles, _ = titles_of(X, data.reading)
    return catalogue_of(titles, labels_of(y), data.reading, known=category_names(data.labels))
