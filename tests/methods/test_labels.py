"""The label model, the queue and the groups, on clusters of vectors whose true categories are known."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from pgmwn_fast.methods.audit import Audit
from pgmwn_fast.methods.labels.beliefs import Beliefs, Prototypes
from pgmwn_fast.methods.labels.evidence import Evidence, Reviews, Rows
from pgmwn_fast.methods.labels.groups import find_groups
from pgmwn_fast.methods.labels.model import LabelModel
from pgmwn_fast.methods.labels.names import name_evidence
from pgmwn_fast.methods.labels.queue import review_order
from pgmwn_fast.methods.labels.verdict import Verdict

CATEGORIES, KINDS, ROWS = 12, 36, 1080


class Shop:
    """Each category has three kinds of product. A rule sends the kinds in `moved` to the next category."""

    def __init__(self, moved=(), has_names=False):
        torch.manual_seed(0)
        centres, kinds = torch.randn(CATEGORIES, 64), torch.randn(KINDS, 64)
        self.kind = torch.arange(ROWS) % KINDS
        self.truth = self.kind % CATEGORIES
        self.vectors = F.normalize(centres[self.truth] + kinds[self.kind] + torch.randn(ROWS, 64))
        self.names = F.normalize(centres if has_names else torch.randn(CATEGORIES, 64))
        self.given = (self.truth + torch.isin(self.kind, torch.tensor(moved))) % CATEGORIES

    def queue(self, length, reviewed=()):
        is_reviewed = np.isin(np.arange(ROWS), reviewed)
        return torch.from_numpy(
            review_order(self.vectors, self.given.numpy(), np.zeros(ROWS), is_reviewed, length)
        )

    def probabilities(self, rows, answers=None):
        anchors = Rows.near(self.vectors, self.vectors, self.given, torch.arange(ROWS))
        reviews = Reviews(rows, self.truth[rows] if answers is None else answers, torch.ones(len(rows)))
        by_names = name_evidence(self.vectors, self.given, self.names)
        self.model = LabelModel(Evidence(anchors, self.names), by_names, reviews)
        return torch.cat([logits for _, logits in self.model.logits(anchors)]).softmax(1)

    def accuracy(self, rows, answers=None):
        return float((self.probabilities(rows, answers).argmax(1) == self.truth).float().mean())


RULES = list(range(0, 12, 2))  # a sixth of the rows


def test_a_few_reviews_mend_whole_groups():
    shop = Shop(RULES)
    assert shop.accuracy(shop.queue(0)) < 0.86
    assert shop.accuracy(shop.queue(120)) > 0.96
    assert shop.model.is_calibrated


@pytest.mark.parametrize("moved", [[], RULES], ids=["clean", "rules"])
@pytest.mark.parametrize("reviews", ["twenty", "a tenth wrong", "corrections alone"])
def test_poor_reviews_are_no_worse_than_none(moved, reviews):
    shop = Shop(moved)
    rows = shop.queue(20 if reviews == "twenty" else 200)
    answers = shop.truth[rows]
    if reviews == "a tenth wrong":
        answers[::10] = (answers[::10] + 5) % CATEGORIES
    elif reviews == "corrections alone":  # of stray rows, which say nothing of the others
        shop.given[rows] = (answers + torch.randint_like(answers, 1, CATEGORIES)) % CATEGORIES
    is_right = (shop.probabilities(rows, answers).argmax(1) == shop.truth).index_fill(0, rows, True)
    assert is_right.sum() >= (shop.given == shop.truth).index_fill(0, rows, True).sum() - 2
    assert shop.model.is_calibrated == (reviews == "a tenth wrong")


def test_good_names_overrule_labels_and_codes_do_not():
    def wrong_share(shop):
        return name_evidence(shop.vectors, shop.given, shop.names).wrong_share

    named, coded = Shop(has_names=True), Shop()
    assert wrong_share(named) == 0
    for shop in (named, coded):  # rules that go by words which say nothing of the category
        shop.given = shop.given.where(torch.rand(ROWS) < 0.5, torch.randint(4, (ROWS,)))
    assert wrong_share(coded) == 0
    assert wrong_share(named) > 0.3 and named.accuracy(named.queue(0)) > 0.9


def test_a_few_reviews_do_not_tilt_what_the_names_have_sorted():
    shop = Shop(has_names=True)
    shop.given = shop.given.where(torch.rand(ROWS) < 0.5, torch.randint(4, (ROWS,)))
    reviewed = ((shop.truth == 5) & (shop.given == 0)).nonzero()[:5, 0]
    others = (shop.truth != 5) & (shop.given == 0)
    before, after = (shop.probabilities(rows)[others, 5].mean() for rows in (reviewed[:0], reviewed))
    assert after < 1.5 * before


def test_middling_names_have_no_say(monkeypatch):
    monkeypatch.setattr("pgmwn_fast.methods.labels.names._quality", lambda *_, **__: 0.59)
    shop = Shop(has_names=True)
    given = shop.given.where(torch.rand(ROWS) < 0.3, torch.randint(4, (ROWS,)))
    assert name_evidence(shop.vectors, given, shop.names).wrong_share == 0


@given(st.integers(2, 5), st.integers(0, 1000))
def test_a_few_names_have_no_say_since_codes_could_match_by_chance(categories, seed):
    torch.manual_seed(seed)
    truth, centres = torch.arange(300) % categories, torch.randn(categories, 16)
    labels = truth.where(torch.rand(300) < 0.3, torch.randint(categories, (300,)))
    vectors = F.normalize(centres[truth] + 0.5 * torch.randn(300, 16))
    assert name_evidence(vectors, labels, F.normalize(centres)).wrong_share == 0


def test_names_do_not_overrule_right_labels_of_tiny_categories():
    torch.manual_seed(0)
    names, labels = F.normalize(torch.randn(400, 64)), torch.arange(1200) % 400
    assert (
        name_evidence(F.normalize(names[labels] + 0.3 * torch.randn(1200, 64)), labels, names).wrong_share
        == 0
    )


def test_the_queue_visits_each_kind_before_it_repeats_one():
    shop = Shop(RULES)
    first = shop.queue(KINDS // 2)
    second = shop.queue(KINDS // 2, reviewed=first)
    assert len(shop.kind[torch.cat([first, second])].unique()) == KINDS


@given(st.integers(2, 30), st.integers(2, 5), st.integers(0, 100))
def test_a_row_is_left_out_of_the_means_that_judge_it(rows, categories, seed):
    torch.manual_seed(seed)
    vectors, beliefs = F.normalize(torch.randn(rows, 8)), Beliefs.of([torch.randn(rows, categories)])
    found = Prototypes(vectors, beliefs, categories).cosines(vectors, beliefs.dense(categories))
    sums = beliefs.dense(categories)[1:].T @ vectors[1:]
    torch.testing.assert_close(
        found[0], sums @ vectors[0] / sums.norm(dim=1).clamp_min(0.1), atol=1e-4, rtol=0
    )


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), min_size=1, max_size=12))
def test_no_category_loses_its_last_training_row(pairs):
    labels, preferred = np.array(pairs).T
    verdict = Verdict.empty(len(labels), 4)
    verdict.categories[:, 0], verdict.label_support[:] = preferred, 1
    targets = verdict.targets(labels, np.arange(len(labels)))
    assert set(labels) <= set(targets)
    assert ((targets == labels) | (targets == preferred)).all()
    assert (targets != preferred).sum() <= len(set(labels))


def test_lone_wrong_labels_are_left_to_the_network_if_most_are_lone():
    labels, verdict = np.arange(12) % 2, Verdict.empty(12, 2)
    verdict.categories[:, 0], verdict.label_margins[:] = labels, 1
    verdict.categories[:4, 0], verdict.label_margins[:4] = 1 - labels[:4], -1
    for lone, replaced, visited in ((2, [0, 1, 2, 3], range(12)), (3, [3], [3])):
        verdict.label_support[:] = np.arange(12) >= lone
        targets = verdict.targets(labels, np.arange(12))
        assert np.flatnonzero(targets != labels).tolist() == replaced
        assert np.flatnonzero(verdict.as_first_visits(labels, targets, True).visits).tolist() == list(visited)


def test_a_group_names_its_categories_and_its_word():
    titles = ["mild shampoo"] * 9 + [f"rinse conditioner {size}" for size in range(6)] + ["comb"] * 2
    suspicions = np.array([0.1] * 9 + [0.6, 0.7, 0.8, 0.9, 0.6, 0.6] + [0.9] * 2)
    audit = Audit(np.ones(17), suspicions, np.array([0] * 9 + [1] * 6 + [2] * 2))
    ((category, suggestion, rows, word),) = find_groups(titles, np.zeros(17, dtype=int), audit)
    assert (category, suggestion, rows.tolist(), word) == (0, 1, [12, 11, 10, 9, 13, 14], "rinse")
