"""Fits the n-gram model: a linear SVM per category."""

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
    tokens: Tokens, targets: np.ndarray, trust: np.ndarray, rivals: np.ndarray, seed: int
) -> NgramModel:
    """Fits the model. `trust` [n] weights the rows, and `rivals` [n, k] are the categories that each resembles.

    A category's SVM sees its own rows, those that have it as a rival, and a sample that stands for the rest.
    """
    features, sizes = NgramFeatures.of(tokens), np.bincount(targets)
    return_freed_memory()
    matrix, rows, generator = features(tokens), len(targets), np.random.default_rng(seed)
    near = np.column_stack([targets, rivals])
    rows_near = sparse.csr_matrix(
        (np.ones(near.size, bool), near.ravel(), np.arange(rows + 1) * near.shape[1])
    ).T.tocsr()
    rows_near.sum_duplicates()
    sampled = min(rows, max(_FEWEST_SAMPLED, int(_ALL_PAIRS / len(sizes))))
    del tokens, near
    return_freed_memory()

    def problems() -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Yields each category's rows, whether they are its own, and their weights."""
        for category, size in enumerate(sizes):
            hard = rows_near[category].indices
            others = np.setdiff1d(
                np.sort(generator.choice(rows, sampled, replace=False)), hard, assume_unique=True
            )
            chosen = np.concatenate([hard, others])
            is_own = targets[chosen] == category
            importance = np.where(is_own, sizes.mean() / size, 1.0)
            importance[len(hard) :] = rows / sampled
            yield chosen, is_own, importance * trust[chosen]

    # liblinear has one random generator for all threads, so only processes give the same model every time.
    in_parallel = Parallel(_processes(sampled * len(sizes)))
    fitted = in_parallel(delayed(fit_svm)(matrix, *problem, sampled < rows) for problem in problems())
    bias = np.array([intercept for _, intercept in fitted], dtype=np.float32)
    weights = sparse.vstack([row for row, _ in fitted])
    matrix = fitted = None  # frees them before the transpose makes another copy
    return_freed_memory()
    return NgramModel(features, weights.T.tocsr(), bias)


def _processes(pairs: int) -> int:
    """Returns how many processes fit `pairs` rows x categories soonest."""
    cores = min(torch.get_num_threads(), _MOST_PROCESSES)
    return cores if _START_PAIRS + pairs / cores < pairs else 1
