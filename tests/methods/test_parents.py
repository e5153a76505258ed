"""The n-gram model's columns for the parents in the categories' paths."""

import numpy as np

from pgmwn_fast.data.reading import Reading
from pgmwn_fast.data.tokens import tokenize
from pgmwn_fast.inference.back_off import CategoryTree
from pgmwn_fast.methods.ngram_fitting import fit_ngrams
from tests.tiny import TOKENIZER

TITLES = ["mug", "tea cup", "teapot", "usb cable", "wall charger", "tent"] * 3 + ["tea"]
TARGETS = np.array([0, 0, 1, 2, 3, 4] * 3 + [0])


def fitted(categories):
    chains = categories and CategoryTree(categories, Reading()).chains
    tokens = tokenize(TOKENIZER, TITLES, 8)
    return fit_ngrams(tokens, TARGETS, np.ones(len(TITLES)), TARGETS[:, None], 0, chains)[0]


def test_a_category_gains_on_strangers_from_its_siblings_titles():
    tea = tokenize(TOKENIZER, ["tea"], 8)
    (flat,), (nested,) = (fitted(names).scores(tea) for names in (None, ["K>a", "K>b", "E>c", "E>d", "e"]))
    assert nested[1] - nested[2] > flat[1] - flat[2] + 1


def test_only_parents_that_tell_categories_apart_get_a_column():
    model = fitted(["All>K>Same>x>a", "All>K>Same>x>b", "All>K>Same>c", "All>Only>d", "All>e"])
    assert model.columns.tolist() == [[0, 5, 6], [1, 5, 6], [2, 6, 6], [3, 3, 3], [4, 4, 4]]


def test_flat_labels_give_the_same_model_as_before():
    plain = fitted(None).to_arrays()
    for names in ("abcde", [f"Shop > {name}" for name in "abcde"]):
        found = fitted(list(names)).to_arrays()
        assert found.keys() == plain.keys() and all(np.array_equal(found[key], plain[key]) for key in plain)
