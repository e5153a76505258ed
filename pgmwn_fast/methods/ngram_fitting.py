"""Fits the n-gram model: a linear SVM per category."""

import warnings

import numpy as np
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.svm import LinearSVC

from pgmwn_fast.data.tokens import Tokens
from pgmwn_fast.models.ngrams import NgramFeatures, NgramModel
from pgmwn_fast.training.hardware import return_freed_memory

_COST = 0.7
_SMALLEST_WEIGHT = 0.02
# Up to this many rows x categories, every SVM sees every row. Beyond it, time grows with the rows alone.
_ALL_PAIRS = 2e7
_FEWEST_SAMPLED = 2000


def fit_ngrams(
    tokens: Tokens, targets: np.ndarray, trust: np.ndarray, rivals: np.ndarray, seed: int
) -> NgramModel:
    """`trust` [n] weights the rows, and `rivals` [n, k] are the categories that each row is most easily taken for.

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

    weights, bias = [], np.empty(len(sizes), dtype=np.float32)
    for category, size in enumerate(sizes):
        hard = rows_near[category].indices
        chosen = np.concatenate([hard, np.setdiff1d(generator.choice(rows, sampled, replace=False), hard)])
        is_own = targets[chosen] == category
        importance = np.where(is_own, sizes.mean() / size, 1.0)
        importance[len(hard) :] = rows / sampled
        part, columns = _without_empty_columns(matrix[chosen]) if sampled < rows else (matrix[chosen], None)
        svm = LinearSVC(C=_COST, dual=True, tol=0.01, random_state=0)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            svm.fit(part, is_own, sample_weight=importance * trust[chosen])
        kept = np.flatnonzero(np.abs(svm.coef_[0]) > _SMALLEST_WEIGHT)
        entries = svm.coef_[0, kept], kept if columns is None else columns[kept], [0, len(kept)]
        weights.append(sparse.csr_matrix(entries, (1, matrix.shape[1]), dtype=np.float32))
        bias[category] = svm.intercept_[0]
    del matrix
    return_freed_memory()
    weights = [sparse.vstack(weights)]  # frees the pieces before the transpose makes another copy
    return NgramModel(features, weights[0].T.tocsr(), bias)


def _without_empty_columns(matrix: sparse.csr_matrix) -> tuple[sparse.csr_matrix, np.ndarray]:
    columns, indices = np.unique(matrix.indices, return_inverse=True)
    return sparse.csr_matrix((matrix.data, indices, matrix.indptr)), columns
