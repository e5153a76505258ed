"""Lists the choices that make a method: two recipes, and the presets and switches that modify them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from pgmwn_fast.errors import UserError

AWP_GAMMA = 5e-5


@dataclass(frozen=True)
class Recipe:
    """The defaults are the default recipe."""

    pooling: Literal["mean", "first", "query"] = "mean"
    head: Literal["cosine", "paper", "mlp", "linear", "pair"] = "cosine"
    live_categories: bool = False
    """Encode the category names in every pass, and train through them."""
    ldam: bool = True
    """Give rare categories a margin. Otherwise the loss is cross-entropy."""
    weighting: Literal["prior", "paper", "superloss", "uniform"] = "prior"
    priors: bool = True
    """Guide the weight net by the three order losses."""
    use_history: bool = True
    """Judge a row by its margin averaged over the epochs, and draw meta batches from the better rows."""
    soft_labels: bool = True
    """From its second visit, what a row's given label loses in weight goes to the model's own label."""
    label_model: bool = True
    """Before training, let reviews and the category names replace labels that are wrong in groups."""
    meta_every: int = 8
    """Steps per meta step; 0 for none. In between, the priors alone train the weight net."""
    exact_meta: bool = False
    """Otherwise the meta-gradient comes from the last layer and the head alone, with no virtual step.

    Meta steps are also exact if every step is one, or if they have trusted rows.
    """
    meta_strength: float | None = 1.0
    """Per step, so it is multiplied by `meta_every`. See `Reweighter`."""
    data_parameters: bool = False
    """Learn a temperature per row."""
    retrain_classifier: bool = False
    """Afterwards, train the last layer anew on batches in which all categories are equally likely."""
    simcse_epochs: int = 0
    optimizer: Literal["adamw", "sgd"] = "adamw"
    encoder_rate: float = 1.5e-4
    word_rate: float = 1e-3
    """For the word embeddings, each of which is seen in few steps."""
    head_rate: float = 1e-3
    weight_net_rate: float = 1e-3
    warmup_share: float = 0.06
    dropout: float = 0.0
    token_dropout: float = 0.15
    """The share of a training title's tokens that is left out, which also makes the step shorter."""
    awp: float = 0.0
    """The gamma of adversarial weight perturbation; 0 for none."""
    awp_epsilon: float = 1e-2
    dropout_samples: int = 0
    """For multi-sample dropout before the head."""
    label_smoothing: float = 0.0
    """The share of the target that the other labels divide among them."""
    ema: float = 0.0
    """The decay of an exponential moving average of the weights, which is then the model; 0 for none."""
    swa: Literal["constant", "cyclical"] | None = None
    """The learning rate under stochastic weight averaging."""
    average_best: Sequence[float] = (1.0,)
    """The model is the mean of the best epochs with these weights, best first."""
    prior_shift: float = 0.25
    """Predictions come from the logits less this times the logarithm of the category's size."""
    ngram_weight: float = 4.0
    """What the scores of the n-gram model are multiplied by before they join the logits; 0 for no such model."""
    parents: bool = True
    """The n-gram model also scores the parents in the categories' paths, so that rare ones borrow from them."""
    details: bool = True
    """Of several text columns, the encoder reads mostly the title, and the n-gram model all. Or else both read all."""
    max_tokens: int = 64
    epochs: int = 3
    min_steps: int = 200
    """A small file gets more epochs, up to `max_epochs`, to reach this many steps."""
    max_epochs: int = 20
    patience: int = 3
    """Training stops after this many epochs with no better validation macro-F1."""

    def at_rate(self, factor: float) -> "Recipe":
        """Returns the recipe with all of the model's learning rates times `factor`."""
        rates: dict[str, Any] = {
            name: factor * getattr(self, name) for name in ("encoder_rate", "word_rate", "head_rate")
        }
        return replace(self, **rates)


RECIPES = {
    "default": Recipe(),
    "paper": Recipe(
        pooling="first",
        head="paper",
        live_categories=True,
        weighting="paper",
        use_history=False,
        label_model=False,
        soft_labels=False,
        meta_every=1,
        exact_meta=True,
        meta_strength=None,
        simcse_epochs=1,
        optimizer="sgd",
        encoder_rate=1e-5,
        word_rate=1e-5,
        head_rate=1e-5,
        weight_net_rate=1e-5,
        warmup_share=0.0,
        dropout=0.1,
        token_dropout=0.0,
        prior_shift=0.0,
        ngram_weight=0.0,
        epochs=40,
        max_epochs=40,
    ),
}

_PAIRS = Recipe(
    pooling="query",
    head="pair",
    label_model=False,
    encoder_rate=5e-5,
    word_rate=5e-5,
    token_dropout=0.0,
    ngram_weight=0.0,
    max_tokens=128,
    epochs=2,
)
_RELEVANCE_RECIPES = {
    "default": _PAIRS,
    "paper": replace(
        _PAIRS,
        pooling="first",
        head="linear",
        ldam=False,
        weighting="uniform",
        soft_labels=False,
        meta_every=0,
        encoder_rate=5e-6,
        word_rate=5e-6,
        head_rate=5e-6,
        dropout=0.1,
        awp=AWP_GAMMA,
        average_best=(1.0, 1.0),
        prior_shift=0.0,
        epochs=6,
    ),
}
TASKS = ("categorize", "relevance")

_BASELINE = {
    "label_model": False,
    "soft_labels": False,
    "ngram_weight": 0.0,
    "simcse_epochs": 0,
    "priors": False,
    "exact_meta": True,
}
_PLAIN = _BASELINE | {
    "head": "mlp",
    "live_categories": False,
    "weighting": "uniform",
    "meta_every": 0,
    "ldam": False,
}

METHODS: dict[str, dict[str, Any]] = {
    "pgmwn-ldam": {},
    "pgmwn-ce": {"ldam": False},
    "mwnet-ldam": _BASELINE,
    "mwnet-ce": _BASELINE | {"ldam": False},
    "ce": _PLAIN,
    "ldam": _PLAIN | {"ldam": True},
    "crt": _PLAIN | {"retrain_classifier": True, "prior_shift": 0.0},
    "simcse": _PLAIN | {"simcse_epochs": 1},
    "dp": _PLAIN | {"data_parameters": True},
    "superloss": _PLAIN | {"weighting": "superloss", "ldam": True, "simcse_epochs": 1},
}
DEFAULT_METHOD = "pgmwn-ldam"

SWITCHES: dict[str, dict[str, Any]] = {
    "no-simcse": {"simcse_epochs": 0},
    "with-simcse": {"simcse_epochs": 1},
    "no-priors": {"priors": False},
    "no-meta-gradient": {"meta_every": 0},
    "exact-meta": {"exact_meta": True},
    "no-soft-labels": {"soft_labels": False},
    "no-label-model": {"label_model": False},
    "no-ngrams": {"ngram_weight": 0.0},
    "no-parents": {"parents": False},
    "joined-columns": {"details": False},
    "awp": {"awp": AWP_GAMMA},
    "multi-dropout": {"dropout_samples": 5},
    "label-smoothing": {"label_smoothing": 0.1},
    "ema": {"ema": 0.99},
    "swa": {"swa": "cyclical"},
    "average-best": {"average_best": (1.0, 1.0)},
}


def choose_recipe(recipe: str = "default", method: str = DEFAULT_METHOD, task: str = TASKS[0]) -> Recipe:
    """Builds a recipe. `method` is a preset, then any switches after colons, as in "pgmwn-ce:no-priors"."""
    preset, *switches = method.split(":")
    changes: dict[str, Any] = {}
    for name, known in [(preset, METHODS), *((switch, SWITCHES) for switch in switches)]:
        if name not in known:
            raise UserError(f"{name!r} in the method {method!r} is not one of {', '.join(known)}")
        changes |= known[name]
    if task == "relevance":
        changes.pop("head", None)  # the three layers belong to PGMWN's baselines
        return replace(_RELEVANCE_RECIPES[recipe], **changes)
    return replace(RECIPES[recipe], **changes)
