"""Continues a trained model on a catalogue that has changed, in fewer steps than a first run takes."""

import logging
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pgmwn_fast.data.tokens import Tokens
from pgmwn_fast.methods.categorize import CategorizeJob, Examples
from pgmwn_fast.methods.history import PastVisits
from pgmwn_fast.methods.recipes import Recipe
from pgmwn_fast.models.classifier import Classifier
from pgmwn_fast.training.job import StepOptions
from pgmwn_fast.training.ranks import Ranks

# Chosen on validation rows, after a tenth more rows.
_EPOCHS = 2
_FEWEST_STEPS = 50
_REPLAYED_PER_NEW = 2
_LOWEST_RATE_FACTOR = 1 / 3
_FEWEST_REPLAYED = 0.05  # of the earlier rows

logger = logging.getLogger(__name__)


class EarlierHistory(NamedTuple):
    """What an earlier model knew of some rows."""

    is_known: np.ndarray
    """Whether it had the row, with the same label."""
    past: PastVisits


def with_replay(new: np.ndarray, old: np.ndarray, size: int, generator: np.random.Generator) -> np.ndarray:
    """Shuffles the `new` rows with as many of the `old` as make up an epoch of `size` rows."""
    replayed = generator.choice(old, size - len(new), replace=False)
    return generator.permutation(np.concatenate([new, replayed]))


class ContinuedJob(CategorizeJob):
    """Trains on the new and the relabelled rows, and on twice as many of the others, drawn afresh each epoch.

    The more rows are new, the more it is like a first run, in its epochs and its learning rates.
    """

    def __init__(
        self,
        model: Classifier,
        examples: Examples,
        names: Tokens,
        recipe: Recipe,
        options: StepOptions,
        trusted: Examples | None,
        ranks: Ranks,
        earlier: EarlierHistory | None,
        whole_epochs: bool,
    ) -> None:
        """Plans the epochs. With no `earlier` history, every row counts as new."""
        size = len(examples.targets)
        is_new = np.ones(size, dtype=bool) if earlier is None else ~earlier.is_known
        if examples.is_reviewed is not None:  # a confirmed label was in doubt, and has had little weight
            is_new |= examples.is_reviewed
        self._new, self._old = np.flatnonzero(is_new), np.flatnonzero(~is_new)
        if earlier is None:
            recipe = replace(recipe.at_rate(_LOWEST_RATE_FACTOR), epochs=1, min_steps=_FEWEST_STEPS)
        else:
            logger.info("--init-from: %d training rows are new or reviewed.", len(self._new))
            recipe = recipe.at_rate(max(float(is_new.mean()) ** 0.5, _LOWEST_RATE_FACTOR))
            if _REPLAYED_PER_NEW * len(self._new) < len(self._old):
                recipe = replace(recipe, epochs=min(_EPOCHS, recipe.epochs), min_steps=_FEWEST_STEPS)
        super().__init__(model, examples, names, recipe, options, trusted, ranks, keeps_names=True)
        if not whole_epochs:
            replayed = max(
                _REPLAYED_PER_NEW * len(self._new), int(_FEWEST_REPLAYED * size), options.batch_size
            )
            self.epoch_size = min(len(self._new) + replayed, size)
        if earlier is not None:  # the model has memorised some wrong labels, so only their past tells them
            self.objective.history.restore(earlier.past, examples.targets)

    def epoch_rows(self, generator: np.random.Generator) -> np.ndarray:
        return with_replay(self._new, self._old, self.epoch_size, generator)
