"""Lays out the categories as a tree, with the rows and the F1 of each branch."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from pgmwn_fast.data.catalogue import Catalogue
from pgmwn_fast.data.labels import LabelPaths
from pgmwn_fast.inference.evaluation import Evaluation
from pgmwn_fast.inference.levels import Levels
from pgmwn_fast.inference.metrics import category_f1


@dataclass
class Branch:
    name: str
    size: int
    """The training rows below it."""
    held_out: int
    f1: float | None
    children: list["Branch"] = field(default_factory=list)


def category_tree(
    categories: Sequence[str], sizes: np.ndarray, data: Catalogue, held_out: Evaluation | None
) -> list[Branch]:
    """Returns the top branches, each with its largest child first, or none if the categories are no paths."""
    targets = predicted = np.zeros(0, dtype=np.int64)
    if held_out is not None:
        data, (targets, predicted, *_) = held_out.data, held_out.predictions
    levels = Levels.of(categories, data, targets)
    if levels.depth == 1:
        return []
    count, own = len(levels.paths), levels.nodes[: len(categories)]
    label_paths = LabelPaths(data.reading)
    top: list[Branch] = []
    branches: dict[int, Branch] = {}
    for level in range(levels.depth):
        nodes = own[:, level]
        totals = np.bincount(nodes, sizes, count).astype(int)
        true = levels.nodes[targets, level]
        scored, f1 = (
            np.bincount(true, minlength=count),
            category_f1(true, levels.nodes[predicted, level], count),
        )
        largest_first = np.argsort(-totals[nodes], kind="stable")
        for chain in own[largest_first].tolist():
            node = chain[level]
            if node not in branches:
                name = label_paths.levels(levels.paths[node])[-1]
                branches[node] = Branch(name, totals[node], scored[node], f1[node] if scored[node] else None)
                (branches[chain[level - 1]].children if level else top).append(branches[node])
    return top
