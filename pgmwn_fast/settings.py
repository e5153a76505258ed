"""The settings of a training run. Importing this does not load torch."""

import math
from dataclasses import dataclass, field
from importlib.util import find_spec

from pgmwn_fast.errors import UserError
from pgmwn_fast.methods.recipes import Recipe

DEFAULT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL_ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"


@dataclass(frozen=True)
class Settings:
    recipe: Recipe = field(default_factory=Recipe)
    encoder: str | None = None
    """None chooses one by the language of the titles."""
    epochs: int | None = None
    """None leaves it to the recipe."""
    max_steps: int | None = None
    simcse_steps: int | None = None
    """None leaves it to the recipe."""
    batch_size: int = 32
    micro_batch_size: int | None = None
    """The most rows that a rank runs at once."""
    max_tokens: int | None = None
    """None leaves it to the recipe."""
    seed: int = 0
    amp: bool = False
    device: str | None = None
    """None takes a GPU if there is one."""
    cuda_graphs: bool = True
    show_progress: bool = True
    checkpoint_seconds: float = 60
    tensorboard: str | None = None
    """A folder for its logs."""
    init_from: str | None = None
    """The folder of a model to start from, in place of `encoder`."""

    def __post_init__(self) -> None:
        bounds = {
            "--epochs": (self.epochs, 1, math.inf),
            "--max-steps": (self.max_steps, 1, math.inf),
            "--simcse-steps": (self.simcse_steps, 0, math.inf),
            "--batch-size": (self.batch_size, 2, math.inf),
            "--micro-batch-size": (self.micro_batch_size, 1, math.inf),
            "--max-tokens": (self.max_tokens, 8, 512),
            "--seed": (self.seed, 0, 2**63 - 1),
            "--meta-every": (self.recipe.meta_every, 0, math.inf),
            "--awp": (self.recipe.awp, 0, 1),
            "--awp-epsilon": (self.recipe.awp_epsilon, 0, 1),
            "--dropout-samples": (self.recipe.dropout_samples, 0, 64),
            "--label-smoothing": (self.recipe.label_smoothing, 0, 0.5),
            "--ema": (self.recipe.ema, 0, 0.99999),
            "--checkpoint-seconds": (self.checkpoint_seconds, 0, math.inf),
        }
        for option, (value, lowest, highest) in bounds.items():
            if value is not None and not value >= lowest:
                raise UserError(f"{option} must be at least {lowest}, not {value}")
            if value is not None and value > highest:
                raise UserError(f"{option} must be at most {highest}, not {value}")
        if not 0 < self.recipe.encoder_rate < math.inf:
            raise UserError(f"--learning-rate must be above 0, not {self.recipe.encoder_rate}")
        if not all(0 < weight < math.inf for weight in self.recipe.average_best):
            raise UserError(f"the weights of --average-best must be above 0, not {self.recipe.average_best}")
        if self.recipe.ema and self.recipe.swa:
            raise UserError("--ema and --swa each make the final weights: choose one")
        if self.tensorboard is not None and find_spec("tensorboard") is None:
            raise UserError("--tensorboard needs its package: pip install tensorboard")

    def training_steps(self, recipe: Recipe, steps_per_epoch: int) -> int:
        if self.max_steps and not self.epochs:
            return self.max_steps
        enough = min(max(recipe.epochs, -(-recipe.min_steps // steps_per_epoch)), recipe.max_epochs)
        steps = (self.epochs or enough) * steps_per_epoch
        return min(steps, self.max_steps or steps)
