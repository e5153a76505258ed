"""Fits one category's linear SVM. Worker processes import this module, so it must not import torch."""

import warnings

import numpy as np
from scipy import sparse
from sklearn import config_context
from sklearn.exceptions import ConvergenceWarning
from sklearn.svm import LinearSVC

_COST = 0.7
_SMALLEST_WEIGHT = 0.02


def fit_svm(
    matrix: sparse.csr_matrix, rows: np.ndarray, is_own: np.ndarray, row_weights: np.ndarray, is_sample: bool
) -> tuple[sparse.csr_matrix, float]:
    """Returns the weights [1, F], without the small ones, and the bias. A sample of rows uses few of the columns."""
    part, columns = _without_empty_columns(matrix[rows]) if is_sample else (matrix[rows], None)
    svm = LinearSVC(C=_COST, dual=True, tol=0.01, random_state=0)
    without_checks = config_context(assume_finite=True, skip_parameter_validation=True)
    with without_checks, warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        svm.fit(part, is_own, sample_weight=row_weights)
    kept = np.flatnonzero(np.abs(svm.coef_[0]) > _SMALLEST_WEIGHT)
    entries = svm.coef_[0, kept], kept if columns is None else columns[kept], [0, len(kept)]
    return sparse.csr_matrix(entries, (1, matrix.shape[1]), dtype=np.float32), svm.intercept_[0]


def _without_empty_columns(matrix: sparse.csr_matrix) -> tuple[sparse.csr_matrix, np.ndarray]:
    columns, indices = np.unique(matrix.indices, return_inverse=True)
    return sparse.csr_matrix((matrix.data, indices, matrix.indptr)), columns
