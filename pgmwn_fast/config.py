"""Declares each option of a training run once, with its default, its check and its help.

The commands' flags, the keys of `settings.toml` and the parameters of `Categorizer` are made from these fields.
Importing this does not load torch.
"""

import math
from collections.abc import Callable, Collection
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

from pgmwn_fast.errors import OptionError, UserError
from pgmwn_fast.methods.recipes import (
    AWP_GAMMA,
    DEFAULT_METHOD,
    METHODS,
    RECIPES,
    SWITCHES,
    TASKS,
    Recipe,
    choose_recipe,
)

FORMATS = "CSV, TSV, xlsx, Parquet, JSON, JSON Lines or fastText lines, gzipped or not"
_COLUMN_DEFAULT = "(default: found by name, or as a saved model was trained)"

Check = Callable[[Any], str | None]
"""Returns what is wrong with a value, as words that follow the option's name, or None."""


@dataclass(frozen=True)
class Option:
    """What is known of a field of `TrainConfig` beside its type and its default."""

    group: Literal["data", "recipe", "run", "launch"]
    """What it sets: how files are read, the recipe, the training run, or how `torchrun`'s processes meet."""
    help: str | None
    """An option with no help has no flag."""
    metavar: str | None = None
    check: Check | None = None
    choices: Collection[str] | None = None
    value_alone: float | None = None
    """The value that the flag has when none follows it."""
    repeatable: bool = False
    """Giving the flag again adds to its list."""
    in_compare: bool = True
    in_estimator: bool = False
    decides_result: bool = True
    """If not, `settings.toml` leaves it out, and a run may be resumed with another value."""


def _option(default: Any, *details: Any, **named_details: Any) -> Any:
    return field(default=default, metadata={"option": Option(*details, **named_details)})


def _within(lowest: float, highest: float = math.inf) -> Check:
    def check(value: float) -> str | None:
        if not value >= lowest:  # NaN fails this too
            return f"must be at least {lowest}, not {value}"
        return f"must be at most {highest}, not {value}" if value > highest else None

    return check


def _above_zero(value: float | list[float]) -> str | None:
    numbers = value if isinstance(value, list) else [value]
    return None if all(0 < number < math.inf for number in numbers) else f"must be above 0, not {value}"


def _at_most_a_day(seconds: float) -> str | None:
    return None if 0 < seconds <= 86_400 else f"must be above 0 and at most a day, not {seconds}"


def _tensorboard_is_installed(folder: str) -> str | None:
    return None if find_spec("tensorboard") else "needs its package: pip install tensorboard"


@dataclass(frozen=True)
class TrainConfig:
    """The options of a run, checked on construction. None leaves the choice to the recipe or to the data."""

    task: str = _option(
        TASKS[0], "data", "a category for each title, or a label for each query-product pair", choices=TASKS
    )
    data: Path | None = _option(
        None, "data", f"labelled titles: {FORMATS} (default: a synthetic catalogue)", "FILE"
    )
    valid: Path | None = _option(
        None, "data", "rows to pick the best epoch (default: a tenth of --data)", "FILE"
    )
    test: Path | None = _option(None, "data", "rows to report on (without --valid: another tenth)", "FILE")
    meta_data: Path | None = _option(None, "data", "trusted rows for the meta batches", "FILE")
    text_column: list[str] | None = _option(
        None, "data", f"the columns to read and join {_COLUMN_DEFAULT}", "NAME", repeatable=True
    )
    query_column: str | None = _option(None, "data", f"for relevance {_COLUMN_DEFAULT}", "NAME")
    label_column: str | None = _option(None, "data", f"the category column {_COLUMN_DEFAULT}", "NAME")
    encoding: str | None = _option(None, "data", "of text files, such as cp1252 (default: detected)", "NAME")
    sheet: str | None = _option(None, "data", "of a workbook (default: the one with the columns)", "NAME")
    products: Path | None = _option(
        None, "data", "the products' text, for files that have only their ids, as ESCI's do", "FILE"
    )
    group_column: str | None = _option(
        None, "data", "rows with one value in it stay on one side of the split", "NAME"
    )
    category_depth: int | None = _option(None, "data", "cut category paths to N levels", "N")
    category_separator: str | None = _option(
        None, "data", "between the levels of a path (default: > or as the labels show)", "TEXT"
    )
    categories: Path | None = _option(
        None, "data", "a code and a description for each label that is a code", "FILE"
    )
    ignore_label: list[str] | None = _option(
        None, "data", "labels that mean no category, beside Uncategorized", "LABEL", repeatable=True
    )

    encoder: str | None = _option(
        None, "run", "default: a MiniLM that reads the titles' language", "NAME_OR_FOLDER", in_estimator=True
    )
    recipe: str = _option(
        "default",
        "recipe",
        "paper is PGMWN, or for relevance MetaSoul, as printed",
        choices=RECIPES,
        in_estimator=True,
    )
    epochs: int | None = _option(
        None, "run", "default: 3, or 2 for pairs; more for a small file", "N", _within(1), in_estimator=True
    )
    max_steps: int | None = _option(
        None, "run", "train for N steps, or --epochs if that is less", "N", _within(1), in_estimator=True
    )
    batch_size: int = _option(32, "run", "over all GPUs", "N", _within(2), in_estimator=True)
    micro_batch_size: int | None = _option(
        None,
        "run",
        "run N rows at once, for less memory and the same mathematics",
        "N",
        _within(1),
        in_estimator=True,
        decides_result=False,
    )
    learning_rate: float | None = _option(
        None, "recipe", "the encoder's; the others keep their ratio", "RATE", _above_zero, in_estimator=True
    )
    max_tokens: int | None = _option(
        None, "run", "longer texts are cut (default: 64; pairs: 128)", "N", _within(8, 512), in_estimator=True
    )
    meta_every: int | None = _option(
        None, "recipe", f"default: every {Recipe.meta_every} steps", "K", _within(0), in_estimator=True
    )
    simcse_steps: int | None = _option(
        None, "run", "default: none, or an epoch with --recipe paper", "N", _within(0), in_estimator=True
    )
    awp: float | None = _option(
        None,
        "recipe",
        f"adversarial weight perturbation (GAMMA by default {AWP_GAMMA}; 0 turns it off)",
        "GAMMA",
        _within(0, 1),
        value_alone=AWP_GAMMA,
    )
    awp_epsilon: float | None = _option(
        None, "recipe", f"its bound (default: {Recipe.awp_epsilon})", "E", _within(0, 1)
    )
    dropout_samples: int | None = _option(
        None, "recipe", "multi-sample dropout before the head", "K", _within(0, 64)
    )
    label_smoothing: float | None = _option(
        None, "recipe", "the target's share that goes to the other labels", "E", _within(0, 0.5)
    )
    ema: float | None = _option(
        None, "recipe", "keep a moving average of the weights, such as 0.99", "DECAY", _within(0, 0.99999)
    )
    swa: str | None = _option(
        None, "recipe", "stochastic weight averaging, at such a rate", choices=("constant", "cyclical")
    )
    average_best: list[float] | None = _option(
        None, "recipe", "average the best epochs, best first", "WEIGHT", _above_zero
    )
    amp: bool = _option(False, "run", "mixed precision, where the hardware has it", in_estimator=True)
    device: str | None = _option(
        None, "run", "cpu, cuda or cuda:N (default: cuda if there is a GPU)", "NAME", in_estimator=True
    )
    cuda_graphs: bool = _option(True, "run", "run every step eagerly")

    method: str = _option(
        DEFAULT_METHOD,
        "recipe",
        f"one of {', '.join(METHODS)}; then any of {', '.join(f':{name}' for name in SWITCHES)}",
        "NAME",
        in_compare=False,
        in_estimator=True,
    )
    init_from: Path | None = _option(
        None,
        "run",
        "start from this model, whose categories match by name",
        "DIR",
        in_compare=False,
        in_estimator=True,
    )
    corrections: list[Path] | None = _option(
        None,
        "data",
        "label_audit.csv or unlabelled.csv, with reviewed_category filled in",
        "FILE",
        repeatable=True,
        in_compare=False,
    )
    seed: int = _option(
        0, "run", "of the split and of training", "N", _within(0, 2**63 - 1), in_compare=False
    )
    checkpoint_seconds: float = _option(
        60,
        "run",
        "save this often, and after epochs",
        "S",
        _within(0),
        in_compare=False,
        decides_result=False,
    )
    rank_timeout: float = _option(
        300,
        "launch",
        "under torchrun, stop if another process is silent this long",
        "S",
        _at_most_a_day,
        in_compare=False,
        decides_result=False,
    )
    tensorboard: str | None = _option(
        None,
        "run",
        "log each epoch's loss and scores there",
        "DIR",
        _tensorboard_is_installed,
        in_compare=False,
        decides_result=False,
    )
    show_progress: bool = _option(True, "run", None, decides_result=False)

    def __post_init__(self) -> None:
        for name, option in OPTIONS.items():
            value = getattr(self, name)
            if value is None and DEFAULTS[name] is None:
                continue
            if option.choices and value not in option.choices:
                raise OptionError(name, f"must be one of {', '.join(option.choices)}, not {value!r}")
            problem = option.check and option.check(value)
            if problem:
                raise OptionError(name, problem)
        if self.chosen_recipe.ema and self.chosen_recipe.swa:
            raise UserError("--ema and --swa each make the final weights: choose one")

    @cached_property
    def chosen_recipe(self) -> Recipe:
        """Builds the recipe of the task and the method. An option of its group replaces the field of that name."""
        recipe = choose_recipe(self.recipe, self.method, self.task)
        changes = {
            name: value
            for name, value in self._values_in("recipe").items()
            if value is not None and hasattr(recipe, name)
        }
        if not recipe.meta_every:  # a method with no meta steps gets none
            changes.pop("meta_every", None)
        if self.learning_rate is not None:
            recipe = recipe.at_rate(self.learning_rate / recipe.encoder_rate)
            changes["encoder_rate"] = self.learning_rate  # as given, with no rounding
        return replace(recipe, **changes)

    def settings(self) -> dict[str, Any]:
        """Returns the recipe and the options of the run as JSON values, for `metrics.json`."""
        values = self._values_in("run")
        paths = {name: str(value) for name, value in values.items() if isinstance(value, Path)}
        return {"recipe": asdict(self.chosen_recipe), **values, **paths}

    def _values_in(self, group: str) -> dict[str, Any]:
        return {name: getattr(self, name) for name, option in OPTIONS.items() if option.group == group}


OPTIONS: dict[str, Option] = {entry.name: entry.metadata["option"] for entry in fields(TrainConfig)}
DEFAULTS: dict[str, Any] = {entry.name: entry.default for entry in fields(TrainConfig)}
TYPES: dict[str, Any] = {entry.name: entry.type for entry in fields(TrainConfig)}
