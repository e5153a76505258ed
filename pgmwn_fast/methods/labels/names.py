"""Sorts rows by the category names alone, and estimates whether that beats the given labels."""

from typing import NamedTuple

import torch
from torch import Tensor

from pgmwn_fast.methods.labels.beliefs import Beliefs, Prototypes, chunks

_SCALE = 18.0
_ROUNDS = 3
# Names count for nothing below the first `_quality`, and in full from the second.
# Names of a quality up to 0.58 made the audit worse, and from 0.67 much better.
_QUALITIES = (0.62, 0.7)
_ACCURACY_PER_QUALITY = 0.87  # about, on the clean catalogues at hand
_UNDERCOUNT = 1.5  # wrong labels also lower the quality, and so hide a part of themselves
_SMALLEST_SHORTFALL = 0.1
_FEWEST_ROWS = 10  # in the median row's category. From fewer, even right labels teach less than names
# Codes give one category its own name on average, and this many in one file of a thousand.
_FEWEST_MATCHES = 6


class NameEvidence(NamedTuple):
    beliefs: Beliefs
    """From the names, without the labels."""
    wrong_share: float
    """Of the labels, the share that the names may overrule."""


def name_evidence(vectors: Tensor, given: Tensor, names: Tensor) -> NameEvidence:
    """Weighs `names` [C, D] against the labels `given` [n] of the rows `vectors` [n, D].

    Where names and labels differ, either may be at fault. So the names' accuracy is estimated from signs that wrong
    labels hardly change. By as much as their agreement with the labels falls short of that, the labels are wrong.
    """
    count, parts = len(names), list(chunks(len(vectors), len(names)))
    by_name = beliefs = Beliefs.of(2 * _SCALE * vectors[part] @ names.T for part in parts)
    for _ in range(_ROUNDS):  # each category moves from its name towards the rows that the name drew
        prototypes = Prototypes(vectors, beliefs, count)
        cosines = (prototypes.cosines(vectors[part], beliefs.select(part).dense(count)) for part in parts)
        beliefs = Beliefs.of(
            _SCALE * (vectors[part] @ names.T + to_means)
            for part, to_means in zip(parts, cosines, strict=True)
        )

    chosen = beliefs.categories[:, 0]
    labels = Beliefs.certain(given)
    of_labels = Prototypes(vectors, labels, count)
    if of_labels.sizes[given].median() < _FEWEST_ROWS:
        return NameEvidence(beliefs, 0.0)
    quality = _quality(of_labels, given, names, stayed=chosen == by_name.categories[:, 0])
    low, high = _QUALITIES
    trust = min(max((quality - low) / (high - low), 0.0), 1.0)

    def shortfall(predicted: Tensor) -> float:
        agreement = (
            _share(predicted == given) + len(given) ** -0.5
        )  # two standard errors in the labels' favour
        return 1 - agreement / (_ACCURACY_PER_QUALITY * max(quality, low))

    # Right labels teach a classifier at least as much as names do. If these labels do, the names have no say.
    by_labels = [
        of_labels.cosines(vectors[part], labels.select(part).dense(count)).argmax(1) for part in parts
    ]
    if shortfall(torch.cat(by_labels)) < _SMALLEST_SHORTFALL:
        return NameEvidence(beliefs, 0.0)
    return NameEvidence(
        beliefs, trust * min(max(_UNDERCOUNT * shortfall(chosen), 0), _share(chosen != given))
    )


def _quality(of_labels: Prototypes, given: Tensor, names: Tensor, stayed: Tensor) -> float:
    """Multiplies two shares of the rows.

    One is of those whose category's mean is nearest to its own name, and the other of those that `stayed` with their
    nearest name when the categories moved.
    """
    used, has_own_name = of_labels.sizes.nonzero()[:, 0], torch.zeros(len(names), dtype=torch.bool)
    for part in chunks(len(used), len(names)):
        has_own_name[used[part]] = (of_labels.sums[used[part]] @ names.T).argmax(1) == used[part]
    if has_own_name.sum() < _FEWEST_MATCHES:
        return 0.0
    return _share(has_own_name[given[given >= 0]]) * _share(stayed)


def _share(flags: Tensor) -> float:
    return float(flags.float().mean())
