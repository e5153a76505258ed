"""Orders rows by what a review of each would teach."""

import heapq

import numpy as np
import torch
from torch import Tensor

from pgmwn_fast.methods.labels.beliefs import chunks

MOST_CANDIDATES = 16_000  # each is compared with every other
_SERVED_ROWS = 128
_OTHER_LABEL_FACTOR = 0.5  # a review says most about rows that went wrong in the same way
_LEAST_NEED = 0.5  # beside the suspicion: the audit misses many groups, and confirmed labels teach too


def review_order(
    vectors: Tensor, labels: np.ndarray, suspicions: np.ndarray, is_reviewed: np.ndarray, length: int
) -> np.ndarray:
    """Returns up to `length` of the rows that are not reviewed yet, the most useful first.

    A review serves the rows that resemble it, and each row needs only its closest review. The next row is the one
    that serves the most need which is not met yet: greedy facility location. So a large group of suspects gets its
    first review early, and its second only after the other groups have one.
    """
    served, closeness = _closest_rows(vectors, torch.from_numpy(labels))
    needs, met = _LEAST_NEED + suspicions, np.zeros(len(labels), dtype=np.float32)
    np.maximum.at(met, served[is_reviewed], closeness[is_reviewed])

    def gain(row: int) -> float:
        return float((closeness[row] - met[served[row]]).clip(min=0) @ needs[served[row]])

    # A gain only falls as rows are chosen, so it is worked out again only when its old value comes first.
    waiting = sorted((-gain(row), row) for row in np.flatnonzero(~is_reviewed).tolist())
    order: list[int] = []
    while waiting and len(order) < length:
        _, row = heapq.heappop(waiting)
        entry = -gain(row), row
        if waiting and entry > waiting[0]:
            heapq.heappush(waiting, entry)
        else:
            order.append(row)
            neighbours = served[row]
            met[neighbours] = np.maximum(met[neighbours], closeness[row])
    return np.array(order, dtype=np.int64)


def _closest_rows(vectors: Tensor, labels: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Returns [n, k] the rows that each row's review would serve best, itself among them, and how well."""
    found = []
    for part in chunks(len(labels), len(labels) // 8 + 1):
        closeness = (vectors[part] @ vectors.T).relu_().square_()
        closeness *= torch.where(labels[part, None] == labels, 1.0, _OTHER_LABEL_FACTOR)
        found.append(closeness.topk(min(_SERVED_ROWS, len(labels))))
    closeness, served = map(torch.cat, zip(*found, strict=True))
    return served.numpy(), closeness.numpy()
