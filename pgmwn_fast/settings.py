"""The settings of a training run. Importing this does not load torch."""

import math
from dataclasses import dataclass, field
from typing import Literal

from pgmwn_fast.errors import UserError

DEFAULT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
METHODS = ("pgmwn-ldam", "pgmwn-ce")


@dataclass(frozen=True)
class Recipe:
    """The method's choices. The defaults are the default recipe."""

    pooling: Literal["mean", "first"] = "mean"
    head: Literal["cosine", "paper"] = "cosine"
    live_categories: bool = False
    """Encode the category names in every pass, and train through them."""
    weight_net: Literal["prior", "paper"] = "prior"
    use_history: bool = True
    """Judge a row by its margin averaged over the epochs, and draw meta batches from the better rows."""
    soft_labels: bool = True
    """From its second visit, what a row's given label loses in weight goes to the model's own label."""
    optimizer: Literal["adamw", "sgd"] = "adamw"
    encoder_rate: float = 1e-4
    head_rate: float = 1e-3
    weight_net_rate: float = 1e-3
    warmup_share: float = 0.06
    dropout: float = 0.0
    max_margin: float = 0.1
    """LDAM's margin for the rarest category, in units of the head's score."""
    prior_shift: float = 0.25
    """Predictions come from the logits less this times the logarithm of the category's size."""
    meta_every: int = 4
    meta_strength: float | None = 1.0
    """See `Reweighter`."""
    epochs: int = 4
    min_steps: int = 300
    """A small file gets more epochs, up to `max_epochs`, to reach this many steps."""
    max_epochs: int = 12
    patience: int = 3
    """Training stops after this many epochs with no better validation macro-F1."""
    simcse_epochs: int = 0


RECIPES = {
    "default": Recipe(),
    "paper": Recipe(
        pooling="first",
        head="paper",
        live_categories=True,
        weight_net="paper",
        use_history=False,
        soft_labels=False,
        optimizer="sgd",
        encoder_rate=1e-5,
        head_rate=1e-5,
        weight_net_rate=1e-5,
        warmup_share=0.0,
        dropout=0.1,
        max_margin=0.5,
        prior_shift=0.0,
        meta_every=1,
        meta_strength=None,
        epochs=40,
        max_epochs=40,
        simcse_epochs=1,
    ),
}


@dataclass(frozen=True)
class Settings:
    recipe: Recipe = field(default_factory=Recipe)
    encoder: str = DEFAULT_ENCODER
    method: str = METHODS[0]
    epochs: int | None = None
    """None leaves it to the recipe."""
    max_steps: int | None = None
    simcse_steps: int | None = None
    """None leaves it to the recipe."""
    batch_size: int = 32
    max_tokens: int = 64
    """Longer texts are cut."""
    seed: int = 0
    amp: bool = False
    device: str | None = None
    """None takes a GPU if there is one."""
    cuda_graphs: bool = True
    show_progress: bool = True

    def __post_init__(self) -> None:
        bounds = {
            "--epochs": (self.epochs, 1, math.inf),
            "--max-steps": (self.max_steps, 1, math.inf),
            "--simcse-steps": (self.simcse_steps, 0, math.inf),
            "--batch-size": (self.batch_size, 2, math.inf),
            "--max-tokens": (self.max_tokens, 4, 512),
            "--seed": (self.seed, 0, 2**63 - 1),
            "--meta-every": (self.recipe.meta_every, 1, math.inf),
        }
        for option, (value, lowest, highest) in bounds.items():
            if value is not None and value < lowest:
                raise UserError(f"{option} must be at least {lowest}, not {value}")
            if value is not None and value > highest:
                raise UserError(f"{option} must be at most {highest}, not {value}")
        if not 0 < self.recipe.encoder_rate < math.inf:
            raise UserError(f"--learning-rate must be above 0, not {self.recipe.encoder_rate}")
        if self.method not in METHODS:
            raise UserError(f"--method must be one of {', '.join(METHODS)}, not {self.method!r}")

    def training_steps(self, steps_per_epoch: int) -> int:
        recipe = self.recipe
        enough = min(max(recipe.epochs, -(-recipe.min_steps // steps_per_epoch)), recipe.max_epochs)
        steps = (self.epochs or enough) * steps_per_epoch
        return min(steps, self.max_steps or steps)
