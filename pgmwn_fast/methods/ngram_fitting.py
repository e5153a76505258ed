"""Fits the n-gram model: a linear SVM per category, and per parent that categories share."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import torch
from joblib import Parallel, delayed
from scipy import sparse

from pgmwn_fast.data.tokens import Tokens
from pgmwn_fast.methods.svm import fit_svm
from pgmwn_fast.models.ngrams import NgramFeatures, NgramModel
from pgmwn_fast.training.hardware import return_freed_memory

# Up to this many rows x categories, every SVM sees every row. Beyond it, time grows with the rows alone.
_ALL_PAIRS = 2e7
_FEWEST_SAMPLED = 2000
# Starting the processes takes about as long as fitting this many rows x categories.
_START_PAIRS = 1e6
_MOST_PROCESSES = 16


def fit_ngrams(
    tokens: Tokens,
    targets: np.ndarray,
    trust: np.ndarray,
    rivals: np.ndarray,
    seed: int,
    chains: np.ndarray | None = None,
    labels: np.ndarray | None = None,
) -> tuple[NgramModel, np.ndarray]:
    """Fits the model. `trust` [n] weights the rows, and `rivals` [n, k] are the categories that each resembles.

    A category's SVM sees its own rows, those that have it as a rival, and a sample that stands for the rest.
    `chains` [C, depth] are the categories' parents, as `CategoryTree` gives them.

    Also returns [n]: how the SVM of each row's label would score the row had it not learned from it. `labels` are
    for that alone, and by default the `targets`.
    """
    labels = targets if labels is None else labels
    features, sizes = NgramFeatures.of(tokens), np.bincount(targets)
    return_freed_memory()
    matrix, rows, generator = features(tokens), len(targets), np.random.default_rng(seed)
    near = np.column_stack([targets, labels, rivals])
    rows_near = sparse.csr_matrix(
        (np.ones(near.size, bool), near.ravel(), np.arange(rows + 1) * near.shape[1])
    ).T.tocsr()
    rows_near.sum_duplicates()
    sampled = min(rows, max(_FEWEST_SAMPLED, int(_ALL_PAIRS / len(sizes))))
    members, columns = _shared_parents(chains, len(sizes))
    del tokens, near
    return_freed_memory()

    def problems() -> Iterator[tuple[np.ndarray, ...]]:
        """Yields each column's rows, whether they are its own, their weights, and whether they have its label."""
        totals = np.array([sizes[categories].sum() for categories in members])
        for column, categories in enumerate(members):
            hard = np.unique(rows_near[categories].indices)
            others = np.setdiff1d(
                np.sort(generator.choice(rows, sampled, replace=False)), hard, assume_unique=True
            )
            chosen = np.concatenate([hard, others])
            is_own = np.isin(targets[chosen], categories)
            usual_size = sizes.mean() if column < len(sizes) else totals[len(sizes) :].mean()
            importance = np.where(is_own, usual_size / totals[column], 1.0)
            importance[len(hard) :] = rows / sampled
            yield chosen, is_own, importance * trust[chosen], labels[chosen] == column

    # liblinear has one random generator for all threads, so only processes give the same model every time.
    in_parallel = Parallel(_processes(sampled * len(members)))
    fitted = in_parallel(delayed(fit_svm)(matrix, *problem, sampled < rows) for problem in problems())
    bias = np.array([svm.bias for svm in fitted], dtype=np.float32)
    weights, left_out_scores = sparse.vstack([svm.weights for svm in fitted]), np.empty(rows)
    left_out_scores[np.argsort(labels, kind="stable")] = np.concatenate(
        [svm.left_out_scores for svm in fitted]
    )
    matrix = fitted = None  # frees them before the transpose makes another copy
    return_freed_memory()
    return NgramModel(features, weights.T.tocsr(), bias, columns), left_out_scores


def _shared_parents(chains: np.ndarray | None, count: int) -> tuple[list[list[int]], np.ndarray | None]:
    """Returns the categories below each of the model's columns, and `NgramModel.columns`."""
    below = defaultdict(list)
    chain_lists = [] if chains is None else chains.tolist()
    for category, chain in enumerate(chain_lists):
        for parent in chain:
            below[parent].append(category)
    # A parent of one category or of all says nothing, and two parents of the same categories are one.
    members, column_of, columns = [[category] for category in range(count)], {}, []
    for category, chain in enumerate(chain_lists):
        by_size = {len(below[parent]): parent for parent in chain if parent >= 0}
        nearest = [by_size[size] for size in sorted(by_size) if 1 < size < count][:2]
        for parent in nearest:
            key = below[parent][0], len(below[parent])
            if key not in column_of:
                column_of[key] = len(members)
                members.append(below[parent])
        found = [column_of[below[parent][0], len(below[parent])] for parent in nearest] or [category]
        columns.append([category, found[0], found[-1]])
    return members, np.array(columns) if column_of else None


def _processes(pairs: int) -> int:
    """Returns how many processes fit `pairs` rows x categories soonest."""
    cores = min(torch.get_num_threads(), _MOST_PROCESSES)
    return cores if _START_PAIRS + pairs / cores < pairs else 1
