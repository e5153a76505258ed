"""Answers with a parent category where no full path is sure enough."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from pgmwn_fast.data.labels import LabelPaths, label_key
from pgmwn_fast.data.reading import Reading
from pgmwn_fast.inference.acceptance import CONFIDENCE_DIGITS, Limits, is_accepted, min_confidence
from pgmwn_fast.inference.metrics import wilson_interval

_PRECISIONS = np.arange(500, 1000, 5) / 1000
# From 0.5: a parent that is likelier wrong than right is no answer, whatever the average allows.
_TRIED_LIMITS = (1 - np.geomspace(0.5, 1e-4, 200)).round(CONFIDENCE_DIGITS)


class CategoryTree:
    """The parents of a model's categories. A parent's probability is the sum over the categories below it."""

    def __init__(self, categories: Sequence[str], reading: Reading) -> None:
        self._label_paths = LabelPaths(reading)
        paths = [self._parents(category) for category in categories]
        spelling = {label_key(path): path for parents in reversed(paths) for path in parents}
        self.parents = list(spelling.values())
        """As the labels write them."""
        self._index = {key: index for index, key in enumerate(spelling)}
        self._depth = max(1, *map(len, paths))
        self.chains = self.chains_of(categories)
        self._chains = torch.from_numpy(self.chains)

    def _parents(self, label: str) -> list[str]:
        return self._label_paths.beginnings(label)[:-1]

    def chains_of(self, labels: Sequence[str]) -> np.ndarray:
        """Returns [n, depth]: each label's parent at each level, or -1 where it has none that the tree knows."""
        chains = {}
        for label in set(labels):
            known = [self._index.get(label_key(path), -1) for path in self._parents(label)]
            chains[label] = [*known, *[-1] * self._depth][: self._depth]
        return np.array([chains[label] for label in labels])

    def above_best(self, probabilities: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """Returns [n, depth] the parents of each row's best category, and their probabilities. -1 has none."""
        chains = self._chains[probabilities.argmax(1)]
        sums = [
            (probabilities * (self._chains[:, level] == chains[:, level, None])).sum(1)
            for level in range(self._depth)
        ]
        return chains.numpy(), (torch.stack(sums, dim=1) * (chains >= 0)).numpy()

    def accepted(self, probabilities: Tensor, limit: float) -> list[str | None]:
        """Returns each row's deepest parent whose probability reaches `limit`."""
        chains, sums = self.above_best(probabilities)
        depths = is_accepted(sums, limit).sum(1)
        return [
            self.parents[chain[depth - 1]] if depth else None
            for chain, depth in zip(chains, depths, strict=True)
        ]


def fit_parent_limits(
    tree: CategoryTree,
    probabilities: Iterable[Tensor],
    labels: Sequence[str],
    is_right: np.ndarray,
    weights: np.ndarray,
    limits: Limits,
) -> Limits:
    """Finds, for each precision, the lowest probability at which a parent may be the answer.

    The rows that pass `limits` keep their full path, of which `is_right` tells. All answers together must reach the
    precision, less one standard error. `probabilities` come a chunk at a time.
    """
    if not tree.parents:
        return {}
    found = [(*tree.above_best(chunk), chunk.amax(1).numpy()) for chunk in probabilities]
    chains, sums, confidences = map(np.concatenate, zip(*found, strict=True))
    depths = is_accepted(sums, _TRIED_LIMITS[:, None, None]).sum(2)  # [tried, n]
    is_right_at = np.pad(chains == tree.chains_of(labels), ((0, 0), (1, 0)))  # at depth 0 there is no answer
    is_answered, is_right_parent = depths > 0, is_right_at[np.arange(len(chains)), depths]

    parent_limits = {}
    for precision in _PRECISIONS:
        is_full = is_accepted(confidences, min_confidence(limits, precision))
        answered = (is_answered | is_full) * weights
        totals = answered.sum(1).clip(min=1e-9)
        right = np.where(is_full, is_right, is_right_parent) @ weights
        assured, _ = wilson_interval(
            right / totals, totals**2 / (answered @ weights).clip(min=1e-9), errors=1
        )
        if (assured >= precision).any():
            parent_limits[f"{precision:.3f}"] = float(_TRIED_LIMITS[assured >= precision][0])
    return parent_limits


def parent_limit(parent_limits: Limits, precision: float) -> float:
    """Looks up the limit for the next precision that was fitted. It is infinite if there is none."""
    fitted = _PRECISIONS[precision <= _PRECISIONS][:1]
    return parent_limits.get(f"{fitted[0]:.3f}", np.inf) if len(fitted) else np.inf
