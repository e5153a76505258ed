"""Turns held-out rows into estimates for new rows from the same source.

The split trains on each category's first row, so the held-out rows have too few of the small categories, and none of
a category that the model lacks. New rows have both. The whole file tells how many: take out each row in turn, and
count what is left of its category (Good and Turing's estimate).
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from pgmwn_fast.data.catalogue import Catalogue
from pgmwn_fast.data.splitting import group_numbers
from pgmwn_fast.inference.metrics import Predictions, classification_metrics, wilson_interval
from pgmwn_fast.inference.predictor import Predictor, Rows

_FEWEST_STAND_INS = 10
_SHARE_LIKE_MISTAKES = 1 / 3
_DRAWS = 200
_NO_VARIANCE = 1e-12
_ERRORS = 1.96  # 95%


class Sample(NamedTuple):
    """The rows that a score is taken on. The last ones may be stand-ins for rows of a category that the model lacks.

    A stand-in is a row that is scored once more, with its own category hidden from the model.
    """

    rows: np.ndarray
    """Indices into the labelled rows."""
    targets: np.ndarray
    """A stand-in has a category of its own, past the model's."""
    hidden: np.ndarray
    """The category that is hidden, or -1."""
    weights: np.ndarray

    @classmethod
    def of(cls, targets: np.ndarray) -> "Sample":
        """Takes each row once, as it is."""
        return cls(np.arange(len(targets)), targets, np.full(len(targets), -1), np.ones(len(targets)))

    def select(self, entries: np.ndarray | slice) -> "Sample":
        return Sample(*(column[entries] for column in self))

    def at_most(self, count: int) -> "Sample":
        """Draws up to `count` entries, the same ones every time."""
        return self.select(np.random.default_rng(0).permutation(len(self.rows))[:count])

    def logits(self, predictor: Predictor, rows: Rows) -> Iterator[tuple[slice, Tensor]]:
        """Yields one chunk's place and logits after another."""
        for chunk in predictor.chunks(len(self.rows)):
            yield chunk, predictor.logits(rows.select(self.rows[chunk]), self.hidden[chunk])

    def predictions(self, predictor: Predictor, rows: Rows) -> Predictions:
        chosen, confidences = np.empty(len(self.rows), np.int64), np.empty(len(self.rows), np.float32)
        for chunk, logits in self.logits(predictor, rows):
            confidences[chunk], chosen[chunk] = predictor.softmax(logits).cpu().max(1)
        return Predictions(self.targets, chosen, confidences, self.weights)

    def for_limits(self, found: Predictions) -> Predictions:
        """Moves a part of the stand-ins' weight to the model's other mistakes, which it is surer of.

        A hidden category's training rows have pushed its rivals' scores down. So a stand-in passes a confidence limit
        only about half as often as a row of a category that is really new.
        """
        weights, is_stand_in = self.weights.copy(), self.hidden >= 0
        is_mistake = ~found.is_right & ~is_stand_in
        if is_mistake.any():
            weights[is_mistake] *= (
                1 + _SHARE_LIKE_MISTAKES * weights[is_stand_in].sum() / weights[is_mistake].sum()
            )
            weights[is_stand_in] *= 1 - _SHARE_LIKE_MISTAKES
        return found._replace(weights=weights)


@dataclass(frozen=True)
class LongTail:
    """What a file tells of the categories of the rows that will follow it."""

    sizes: np.ndarray
    """[C] each category's rows, or its groups if the rows come in groups."""
    unseen_share: float
    """Of new rows, those whose category the file lacks."""
    seen_once_share: float

    @classmethod
    def of(cls, data: Catalogue, targets: np.ndarray) -> "LongTail":
        """Takes out one row at a time, or one whole group."""
        pairs = group_numbers(data) * (targets.max() + 1) + targets
        _, firsts, pair_of, taken = np.unique(
            pairs, return_index=True, return_inverse=True, return_counts=True
        )
        left = np.bincount(targets)[targets] - taken[pair_of]
        return cls(np.bincount(targets[firsts]), float(np.mean(left == 0)), float(np.mean(left == 1)))

    def sample(self, targets: np.ndarray) -> Sample:
        """Weighs held-out rows with these `targets` like new rows, and adds stand-ins from the smallest categories."""
        sizes = self.sizes[targets].clip(min=2)
        held_out = Sample.of(targets)._replace(weights=sizes / (sizes - 1))  # all but one could be held out
        if not 0 < self.unseen_share < 1:
            return held_out
        total = held_out.weights.sum() * self.unseen_share / (1 - self.unseen_share)
        shuffled = np.random.default_rng(0).permutation(len(targets))
        rows = shuffled[np.argsort(sizes[shuffled], kind="stable")][
            : max(math.ceil(total), _FEWEST_STAND_INS)
        ]
        stand_ins = Sample(
            rows, len(self.sizes) + np.arange(len(rows)), targets[rows], np.full(len(rows), total / len(rows))
        )
        return Sample(*map(np.concatenate, zip(held_out, stand_ins, strict=True)))

    def intervals(self, sample: Sample, chosen: np.ndarray, families: np.ndarray) -> dict[str, list[float]]:
        """Returns each metric's 95% interval. `families` numbers the held-out rows that were held out together.

        A Bayesian bootstrap of the families gives each metric's variance. Wilson's interval for a share with that
        variance stays within 0 and 1, and has a width even if every row is right.
        """
        generator, count = np.random.default_rng(0), families.max() + 1
        is_stand_in, unseen_categories = sample.hidden >= 0, np.sum(self.sizes == 1)
        draws = []
        for _ in range(_DRAWS):
            weights = sample.weights * generator.exponential(size=count)[families[sample.rows]]
            if is_stand_in.any():  # their share comes from the whole file, and so does its error
                odds = self.unseen_share / (1 - self.unseen_share)
                odds *= generator.gamma(unseen_categories) / unseen_categories
                weights[is_stand_in] *= odds * weights[~is_stand_in].sum() / weights[is_stand_in].sum()
            draws.append(classification_metrics(sample.targets, chosen, weights))
        # If the rows are all right or all wrong, no draw shows what other rows might give.
        is_uniform = len(np.unique((sample.targets == chosen)[~is_stand_in])) == 1
        intervals = {}
        for name, value in classification_metrics(sample.targets, chosen, sample.weights).items():
            variance = np.var([draw[name] for draw in draws])
            rows = count if is_uniform or variance < _NO_VARIANCE else value * (1 - value) / variance
            intervals[name] = np.clip(wilson_interval(value, rows, _ERRORS), 0, 1).tolist()
        return intervals
