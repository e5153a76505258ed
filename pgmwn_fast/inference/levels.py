"""Scores predictions at each level of the categories' paths."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pgmwn_fast.data.catalogue import Catalogue
from pgmwn_fast.data.labels import LabelPaths, label_key
from pgmwn_fast.inference.metrics import classification_metrics
from pgmwn_fast.inference.new_rows import Sample

_DEEPEST = 12


class Levels(NamedTuple):
    """The tree of a model's categories, and of the labels of some rows that it lacks."""

    paths: list[str]
    """Of each node."""
    nodes: np.ndarray
    """[labels, depth] each label's node at each level. A path that has ended repeats its last node."""

    @classmethod
    def of(cls, categories: Sequence[str], data: Catalogue, targets: np.ndarray) -> "Levels":
        """`targets` index `categories`, and past them stand for other labels of `data`."""
        labels = [*categories, *[""] * (int(targets.max(initial=0)) + 1 - len(categories))]
        for row in np.flatnonzero(targets >= len(categories)).tolist():
            labels[targets[row]] = data.labels[row]
        label_paths = LabelPaths(data.reading)
        chains = [label_paths.beginnings(label) for label in labels]
        chains = [[*chain[:-1][: _DEEPEST - 1], chain[-1]] for chain in chains]
        spelling = {label_key(path): path for chain in reversed(chains) for path in chain}
        index, depth = {key: node for node, key in enumerate(spelling)}, max(map(len, chains))
        nodes = [
            [index[label_key(path)] for path in (chain + chain[-1:] * depth)[:depth]] for chain in chains
        ]
        return cls(list(spelling.values()), np.array(nodes))

    @property
    def depth(self) -> int:
        return self.nodes.shape[1]

    def metrics(self, targets: np.ndarray, sample: Sample, chosen: np.ndarray) -> list[dict[str, Any]]:
        """Scores the `chosen` categories of a `sample` of the rows, with all paths cut to each level in turn."""
        true, scores = self.nodes[targets[sample.rows]], []
        # A stand-in's own category counts as one that the model lacks. Its parents can still be right.
        is_lacking = (sample.hidden >= 0)[:, None] & (true == true[:, -1:])
        true = np.where(is_lacking, len(self.paths) + sample.targets[:, None], true)
        for level in range(self.depth):
            found = classification_metrics(true[:, level], self.nodes[chosen, level], sample.weights)
            scores.append({"level": level + 1, **found})
        return scores
