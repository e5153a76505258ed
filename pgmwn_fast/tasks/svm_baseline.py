"""The baseline to beat on product titles: TF-IDF on words and characters, and a linear SVM."""

from itertools import product
from typing import Any

from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import Normalizer
from sklearn.svm import LinearSVC

from pgmwn_fast.data.catalogue import Catalogue, category_indices, category_names
from pgmwn_fast.data.splitting import Inputs
from pgmwn_fast.data.tokens import plain_text
from pgmwn_fast.report.metrics import classification_metrics

_COSTS = (1.0, 0.3, 3.0)
_CLASS_WEIGHTS = ("balanced", None)


def _texts(part: Catalogue) -> list[str]:
    return [plain_text(part.shown(row)) for row in range(len(part))]


def svm_metrics(inputs: Inputs, seed: int) -> dict[str, Any]:
    """The cost and the class weights are chosen by validation macro-F1."""
    rows, valid, test = inputs.split(seed)
    training, names = inputs.data.select(rows), category_names(inputs.data.labels)
    words = TfidfVectorizer(ngram_range=(1, 2), token_pattern=r"\w+|[^\w\s]", sublinear_tf=True)
    characters = TfidfVectorizer(analyzer="char_wb", ngram_range=(3, 5), sublinear_tf=True)
    vectorizer = make_pipeline(make_union(words, characters), Normalizer())
    features = vectorizer.fit_transform(_texts(training))

    def score(svm: LinearSVC, part: Catalogue | None) -> dict[str, float]:
        if not part:
            return {"macro_f1": 0.0}
        predictions = svm.predict(vectorizer.transform(_texts(part)))
        return classification_metrics(category_indices(part.labels, names), predictions)

    targets = category_indices(training.labels, names)
    candidates = (
        LinearSVC(C=cost, class_weight=weights, dual=True, tol=0.01, random_state=seed).fit(features, targets)
        for cost, weights in product(_COSTS, _CLASS_WEIGHTS)
    )
    best = max(candidates, key=lambda svm: score(svm, valid)["macro_f1"])
    return {"test": score(best, test), "settings": {"cost": best.C, "class_weight": best.class_weight}}
