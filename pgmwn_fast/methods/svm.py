"""Fits one category's linear SVM. Worker processes import this module, so it must not import torch."""

import warnings
from typing import NamedTuple

import numpy as np
from scipy import sparse
from sklearn import config_context
from sklearn.exceptions import ConvergenceWarning
from sklearn.svm import LinearSVC

_COST = 0.7
_SMALLEST_WEIGHT = 0.02


class Fitted(NamedTuple):
    weights: sparse.csr_matrix
    """[1, F], without the small ones."""
    bias: float
    left_out_scores: np.ndarray
    """Of the judged rows, each without its own part in the weights. That is close to its score in cross-validation."""


def fit_svm(
    matrix: sparse.csr_matrix,
    rows: np.ndarray,
    is_own: np.ndarray,
    row_weights: np.ndarray,
    is_judged: np.ndarray,
    is_sample: bool,
) -> Fitted:
    """Fits `rows` of the matrix, whose rows have about the length 1. A sample of rows uses few of the columns."""
    part, columns = _without_empty_columns(matrix[rows]) if is_sample else (matrix[rows], None)
    svm = LinearSVC(C=_COST, dual=True, tol=0.01, random_state=0)
    without_checks = config_context(assume_finite=True, skip_parameter_validation=True)
    with without_checks, warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        svm.fit(part, is_own, sample_weight=row_weights)
    kept = np.flatnonzero(np.abs(svm.coef_[0]) > _SMALLEST_WEIGHT)
    entries = svm.coef_[0, kept], kept if columns is None else columns[kept], [0, len(kept)]
    weights, bias = sparse.csr_matrix(entries, (1, matrix.shape[1]), dtype=np.float32), svm.intercept_[0]

    # Under the squared hinge loss, the weights are the sum of the rows, each times 2 x cost x its shortfall.
    scores, signs = part[is_judged] @ svm.coef_[0] + bias, np.where(is_own[is_judged], 1, -1)
    own_parts = 2 * _COST * row_weights[is_judged] * signs * (1 - signs * scores).clip(min=0)
    return Fitted(weights, bias, scores - own_parts)


def _without_empty_columns(matrix: sparse.csr_matrix) -> tuple[sparse.csr_matrix, np.ndarray]:
    columns, indices = np.unique(matrix.indices, return_inverse=True)
    return sparse.csr_matrix((matrix.data, indices, matrix.indptr)), columns
