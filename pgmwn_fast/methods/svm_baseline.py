"""Fits the baseline to beat on product titles: TF-IDF on words and characters, and a linear SVM."""

from collections.abc import Iterator
from itertools import product

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import Pipeline, make_pipeline, make_union
from sklearn.preprocessing import FunctionTransformer, Normalizer
from sklearn.svm import LinearSVC

from pgmwn_fast.data.catalogue import Catalogue
from pgmwn_fast.data.tokens import plain_text

_COSTS = (1.0, 0.3, 3.0)
_CLASS_WEIGHTS = ("balanced", None)


def _texts(part: Catalogue) -> list[str]:
    return [plain_text(part.shown(row)) for row in range(len(part))]


def svm_candidates(training: Catalogue, targets: np.ndarray, seed: int) -> Iterator[Pipeline]:
    """Yields a fitted model for each cost and class weighting. Its `predict` takes a catalogue."""
    words = TfidfVectorizer(ngram_range=(1, 2), token_pattern=r"\w+|[^\w\s]", sublinear_tf=True)
    characters = TfidfVectorizer(analyzer="char_wb", ngram_range=(3, 5), sublinear_tf=True)
    vectorizer = make_pipeline(make_union(words, characters), Normalizer())
    features = vectorizer.fit_transform(_texts(training))
    for cost, weights in product(_COSTS, _CLASS_WEIGHTS):
        svm = LinearSVC(C=cost, class_weight=weights, dual=True, tol=0.01, random_state=seed)
        yield make_pipeline(FunctionTransformer(_texts), vectorizer, svm.fit(features, targets))


def svm_scores(model: Pipeline, part: Catalogue) -> np.ndarray:
    """Returns [n, C]. For two categories, scikit-learn gives only the second's score."""
    scores = model.decision_function(part)
    return scores if scores.ndim == 2 else np.column_stack([-scores, scores])
