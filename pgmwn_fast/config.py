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

FORMATS = "CSV, TSV, xlsx, xls, ods, Parquet, JSON, JSON Lines, an XML feed or fastText lines, packed or not"
_METHOD_HELP = f"one of {', '.join(METHODS)}; then any of {', '.join(f':{name}' for name in SWITCHES)}"
_COLUMN_DEFAULT = "(default: found by name, or as a saved model was trained)"

Check = Callable[[Any], str | None]
"""Returns what is wrong with a value, as words that follow the option's name, or None."""


@dataclass(frozen=True)
class Option:
    """What is known of a field of `TrainConfig` beside its type and its default."""

    group: Literal["data", "recipe", "run", "launch"]
    """What it sets: how files are read, the recipe, the training run, or how `torchrun`'s processes meet."""
    metavar: str | None
    help: str | None
    """An option with no help has no flag."""
    check: Check | None = None
    choices: Collection[str] | None = None
    value_alone: float | None = None
    """The value that the flag has when none follows it."""
    python: bool = False
    """Whether it is a parameter of `Categorizer`."""
    compare: bool = True
    """Whether `compare` takes it."""
    stored: bool = True
    """Whether it decides the result. If not, `settings.toml` leaves it out, and a resumed run may change it."""


def _option(*details: Any, default: Any = None, **named_details: Any) -> Any:
    return field(default=default, metadata={"option": Option(*details, **named_details)})


def _data(*details: Any, **named_details: Any) -> Any:
    return _option("data", *details, **named_details)


def _recipe(*details: Any, **named_details: Any) -> Any:
    return _option("recipe", *details, **named_details)


def _run(*details: Any, **named_details: Any) -> Any:
    return _option("run", *details, **named_details)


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


def _has_tensorboard(folder: str) -> str | None:
    return None if find_spec("tensorboard") else "needs its package: pip install tensorboard"


@dataclass(frozen=True)
class TrainConfig:
    """The options of a run, checked on construction. None leaves the choice to the recipe or to the data."""

    task: str = _data(
        None,
        "a category for each title, or a label for each query-product pair",
        choices=TASKS,
        default=TASKS[0],
        python=True,
    )
    data: Path | None = _data("FILE", f"labelled titles: {FORMATS} (default: a synthetic catalogue)")
    valid: Path | None = _data("FILE", "rows to pick the best epoch, never trained on (default: held out)")
    test: Path | None = _data("FILE", "rows to report on, never trained on (without --valid: held out)")
    meta_data: Path | None = _data("FILE", "trusted rows for the meta batches")
    text_column: list[str] | None = _data(
        "NAME", f"the title, and any further columns to read {_COLUMN_DEFAULT}"
    )
    query_column: str | None = _data("NAME", f"for relevance {_COLUMN_DEFAULT}", python=True)
    label_column: list[str] | None = _data("NAME", f"the category column, or one per level {_COLUMN_DEFAULT}")
    encoding: str | None = _data("NAME", "of text files, such as cp1252 (default: detected)")
    sheet: str | None = _data("NAME", "of a workbook; or a file in a zip, or a list in JSON")
    products: Path | None = _data("FILE", "the products' text, for files with only their ids, as ESCI's are")
    group_column: str | None = _data("NAME", "rows with one value in it stay on one side of the split")
    category_depth: int | None = _data("N", "cut category paths to N levels")
    category_separator: str | None = _data("TEXT", "between a path's levels (default: > or as labels show)")
    categories: Path | None = _data(
        "FILE", "a code and a description for each label, or Google's or Shopify's taxonomy"
    )
    ignore_label: list[str] | None = _data("LABEL", "labels that mean no category, beside Uncategorized")

    encoder: str | None = _run("NAME_OR_FOLDER", "default: a MiniLM for the titles' language", python=True)
    recipe: str = _recipe(
        None,
        "paper is PGMWN, or for relevance MetaSoul, as printed",
        choices=RECIPES,
        default="default",
        python=True,
    )
    epochs: int | None = _run("N", "default: 3, or 2 for pairs; more for few rows", _within(1), python=True)
    max_steps: int | None = _run("N", "train for N steps, or --epochs if less", _within(1), python=True)
    batch_size: int = _run("N", "over all GPUs", _within(2), default=32, python=True)
    micro_batch_size: int | None = _run(
        "N", "run N rows at once: less memory, the same mathematics", _within(1), python=True, stored=False
    )
    learning_rate: float | None = _recipe(
        "RATE", "the encoder's; the others keep their ratio", _above_zero, python=True
    )
    max_tokens: int | None = _run(
        "N", "longer texts are cut (default: 64, or 128 for pairs)", _within(8, 512), python=True
    )
    meta_every: int | None = _recipe(
        "K", f"default: every {Recipe.meta_every} steps", _within(0), python=True
    )
    simcse_steps: int | None = _run(
        "N", "default: none, or an epoch with --recipe paper", _within(0), python=True
    )
    awp: float | None = _recipe(
        "GAMMA",
        f"adversarial weight perturbation (alone: {AWP_GAMMA}; 0 turns it off)",
        _within(0, 1),
        value_alone=AWP_GAMMA,
    )
    awp_epsilon: float | None = _recipe("E", f"its bound (default: {Recipe.awp_epsilon})", _within(0, 1))
    dropout_samples: int | None = _recipe("K", "multi-sample dropout before the head", _within(0, 64))
    label_smoothing: float | None = _recipe("E", "the target's share for the other labels", _within(0, 0.5))
    ema: float | None = _recipe(
        "DECAY", "keep a moving average of the weights, such as 0.99", _within(0, 0.99999)
    )
    swa: str | None = _recipe(
        None, "stochastic weight averaging, at such a learning rate", choices=("constant", "cyclical")
    )
    average_best: list[float] | None = _recipe("WEIGHT", "average the best epochs, best first", _above_zero)
    amp: bool = _run(None, "mixed precision, where the hardware has it", default=False, python=True)
    int8: bool = _run(None, "under --amp on a CPU, train with no int8 products", default=True, python=True)
    device: str | None = _run("NAME", "cpu, cuda or cuda:N (default: cuda if there is a GPU)", python=True)
    cuda_graphs: bool = _run(None, "run every step eagerly", default=True)

    method: str = _recipe("NAME", _METHOD_HELP, default=DEFAULT_METHOD, python=True, compare=False)
    init_from: Path | None = _run(
        "DIR", "start from this model, whose categories match by name", python=True, compare=False
    )
    corrections: list[Path] | None = _data(
        "FILE", "review_queue.csv or another file of a run, with reviewed_category filled in", compare=False
    )
    seed: int = _run("N", "of the split and of training", _within(0, 2**63 - 1), default=0, compare=False)
    checkpoint_seconds: float = _run(
        "S", "save this often, and after epochs", _within(0), default=60, compare=False, stored=False
    )
    rank_timeout: float = _option(
        "launch",
        "S",
        "under torchrun, stop if another process is silent this long",
        _at_most_a_day,
        default=300,
        compare=False,
        stored=False,
    )
    tensorboard: str | None = _run(
        "DIR", "log each epoch's loss and scores there", _has_tensorboard, compare=False, stored=False
    )
    show_progress: bool = _run(None, None, default=True, stored=False)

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
        if self.query_column and self.task != "relevance":
            raise UserError("--query-column needs --task relevance")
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
