"""Compares the metrics with scikit-learn's."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as sklearn_metrics

from pgmwn_fast.inference.metrics import classification_metrics


@pytest.mark.filterwarnings("ignore::UserWarning")
@given(st.lists(st.tuples(st.integers(0, 6), st.integers(0, 6)), min_size=1, max_size=40))
def test_metrics_agree_with_scikit_learn(pairs):
    true, predicted = np.array(pairs).T
    assert classification_metrics(true, predicted) == pytest.approx(
        {
            "micro_accuracy": sklearn_metrics.accuracy_score(true, predicted),
            "macro_accuracy": sklearn_metrics.balanced_accuracy_score(true, predicted),
            "weighted_f1": sklearn_metrics.f1_score(true, predicted, average="weighted"),
            "macro_f1": sklearn_metrics.f1_score(true, predicted, average="macro"),
        }
    )
