"""Chooses the rows of a run's review queue."""

import numpy as np

from pgmwn_fast.methods.labels.queue import review_order
from pgmwn_fast.methods.labels.space import WordVectors
from pgmwn_fast.pipeline.result import TrainResult

_LENGTH = 1000
_CANDIDATES = 16_000


def review_queue(result: TrainResult) -> np.ndarray:
    """Lists the rows to review next, and then those that have been, so that one file holds all reviews."""
    data, relabelling = result.splits.data, result.relabelling
    is_reviewed = np.array(data.catalogue.reviewed or np.zeros(len(data)), dtype=bool)
    if relabelling is None:  # the encoder has not read them all, and their words do nearly as well
        shuffled = np.random.default_rng(0).permutation(len(data))
        rows = shuffled[np.argsort(~is_reviewed[shuffled], kind="stable")][:_CANDIDATES]
        tokens = data.tokens.select(rows)
        vectors, labels = WordVectors(tokens)(tokens), data.targets[rows]
    else:
        rows, vectors, labels = (
            relabelling.anchor_rows,
            relabelling.anchors.vectors,
            relabelling.anchors.given.numpy(),
        )
    chosen = rows[review_order(vectors, labels, result.audit.suspicions[rows], is_reviewed[rows], _LENGTH)]
    rest = result.audit.most_suspect_first()
    rest = rest[~is_reviewed[rest] & ~np.isin(rest, chosen)]
    return np.concatenate([chosen, rest[: _LENGTH - len(chosen)], np.flatnonzero(is_reviewed)])
