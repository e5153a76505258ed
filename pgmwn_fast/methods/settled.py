"""Trains on after the audit, without letting what the model memorises change its opinion of a label."""

import math
from dataclasses import replace

import numpy as np
from torch import nn

from pgmwn_fast.data.tokens import Tokens
from pgmwn_fast.methods.categorize import CategorizeJob, Examples
from pgmwn_fast.methods.continued import with_replay
from pgmwn_fast.methods.history import PastVisits
from pgmwn_fast.methods.recipes import Recipe
from pgmwn_fast.models.classifier import Classifier
from pgmwn_fast.training.job import StepInputs, StepOptions
from pgmwn_fast.training.ranks import Ranks

_PAST_FACTOR = 1000  # each past visit counts this often, so that one more moves no mean margin
_RATE_FACTOR = 1 / 3
_HELD_OUT_WARMUP_SHARE = 0.15
_VISITS_PER_EPOCH = 2 / 3
"""The last stage's visits per held-out row, replay included, for each epoch of the main stage: a sixth more steps."""


class SettledJob(CategorizeJob):
    """Starts each epoch from the same `past`, so that the rows keep their weights and their soft labels."""

    name = "training longer"

    def __init__(
        self,
        model: Classifier,
        examples: Examples,
        names: Tokens,
        recipe: Recipe,
        options: StepOptions,
        trusted: Examples | None,
        ranks: Ranks,
        weight_net: nn.Module,
        past: PastVisits,
    ) -> None:
        recipe = recipe.at_rate(_RATE_FACTOR)
        super().__init__(model, examples, names, recipe, options, trusted, ranks, keeps_names=True)
        self.reweighter.weight_net.load_state_dict(weight_net.state_dict())
        self._past = past._replace(
            visits=_PAST_FACTOR * past.visits, margin_sums=_PAST_FACTOR * past.margin_sums
        )

    def prepare(self, step: int, steps: int) -> StepInputs:
        if step % self.steps_per_epoch == 0:
            self.objective.history.restore(self._past, self._examples.targets)
        return super().prepare(step, steps)


class HeldOutJob(SettledJob):
    """Learns the rows that were held out, among as many of the others, in plain steps."""

    name = "learning the held-out rows"

    def __init__(
        self,
        model: Classifier,
        examples: Examples,
        names: Tokens,
        recipe: Recipe,
        options: StepOptions,
        ranks: Ranks,
        weight_net: nn.Module,
        past: PastVisits,
        is_new: np.ndarray,
        main_epochs: int,
    ) -> None:
        """Plans the steps for the rows that `is_new` marks, after a main stage of `main_epochs`."""
        # An average of the weights would hardly move in so few steps.
        recipe = replace(recipe, meta_every=0, ema=0.0, swa=None, warmup_share=_HELD_OUT_WARMUP_SHARE)
        super().__init__(model, examples, names, recipe, options, None, ranks, weight_net, past)
        self._new, self._old = np.flatnonzero(is_new), np.flatnonzero(~is_new)
        visits = max(_VISITS_PER_EPOCH * main_epochs, 1)
        epochs = max(round(visits / 2), 1)
        rows = math.ceil(visits / epochs * len(self._new))
        self.epoch_size = min(max(rows, self.batch_size), len(is_new))
        self.steps = epochs * self.steps_per_epoch

    def epoch_rows(self, generator: np.random.Generator) -> np.ndarray:
        return with_replay(self._new, self._old, self.epoch_size, generator)
