from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import f1_score

from pgmwn_fast.data.catalogue import Catalogue
from pgmwn_fast.inference.acceptance import acceptance, confidence_limits, min_confidence
from pgmwn_fast.inference.metrics import Predictions, classification_metrics
from pgmwn_fast.inference.new_rows import LongTail, Sample
from pgmwn_fast.inference.predictor import hide


def tail_of(targets, groups=None):
    return LongTail.of(replace(Catalogue(["x"] * len(targets), [], [], 0), groups=groups), np.array(targets))


@given(st.lists(st.tuples(st.integers(0, 8), st.sampled_from(["", "", "a", " A", "b"])), min_size=1))
def test_the_shares_are_those_of_leaving_out_each_row_with_its_group(rows):
    targets, groups = zip(*rows, strict=True)
    owners = [group.strip().lower() or row for row, group in enumerate(groups)]
    pairs = list(zip(targets, owners, strict=True))
    left = [sum(other[0] == target and other[1] != owner for other in pairs) for target, owner in pairs]
    tail = tail_of(targets, list(groups))
    assert tail.unseen_share == pytest.approx(left.count(0) / len(rows))
    assert tail.seen_once_share == pytest.approx(left.count(1) / len(rows))


def test_stand_ins_have_the_unseen_share_come_from_small_categories_and_are_never_right():
    tail = tail_of([0] * 50 + [*range(1, 16)] * 2 + [*range(16, 36)])
    targets = np.array([0] * 10 + [*range(1, 16)])
    sample = tail.sample(targets)
    is_stand_in = sample.hidden >= 0
    assert np.average(is_stand_in, weights=sample.weights) == pytest.approx(0.2)
    assert (targets[sample.rows[is_stand_in]] > 0).all()
    chosen = hide(torch.eye(36)[targets[sample.rows]], sample.hidden).argmax(1).numpy()
    assert ((chosen == targets[sample.rows]) == ~is_stand_in).all()
    metrics = classification_metrics(sample.targets, chosen, sample.weights)
    assert metrics["micro_accuracy"] == pytest.approx(0.8)


def test_for_limits_the_mistakes_take_a_third_of_the_stand_ins_weight():
    sample = Sample(np.arange(3), np.array([0, 0, 2]), np.array([-1, -1, 0]), np.array([1.0, 1.0, 3.0]))
    for chosen, weights in (([0, 1, 1], [1, 2, 2]), ([0, 0, 1], [1, 1, 3])):
        found = Predictions(sample.targets, np.array(chosen), np.ones(3))
        assert sample.for_limits(found).weights == pytest.approx(weights)


def test_the_estimate_is_unbiased_on_a_long_tail_and_its_interval_holds():
    """The made-up model is right more often, the more rows of a category it has had."""
    generator, gaps, is_covered = np.random.default_rng(0), [], []
    chances = np.arange(1, 3001) ** -1.05
    chances /= chances.sum()
    for _ in range(40):
        drawn = generator.choice(len(chances), 1500, p=chances)
        sizes = np.bincount(drawn, minlength=len(chances))
        real = chances @ (sizes / (sizes + 1))
        _, first_rows, targets = np.unique(drawn, return_index=True, return_inverse=True)
        rows = np.setdiff1d(np.flatnonzero(generator.random(len(drawn)) < 0.2), first_rows)
        tail = tail_of(targets)
        sample = tail.sample(targets[rows])
        others = sizes[drawn[rows[sample.rows]]] - 1
        is_right = (generator.random(len(others)) < others / (others + 1)) & (sample.hidden < 0)
        chosen = np.where(is_right, sample.targets, sample.targets == 0)
        gaps.append(classification_metrics(sample.targets, chosen, sample.weights)["micro_accuracy"] - real)
        low, high = tail.intervals(sample, chosen, np.arange(len(rows)))["micro_accuracy"]
        is_covered.append(low < real < high < low + 0.12)
    assert abs(np.mean(gaps)) < 0.01 and np.mean(is_covered) >= 0.85


def test_an_interval_widens_for_twins_and_has_a_width_when_all_is_right():
    targets = np.repeat([0, 1], 100)
    tail, sample, chosen = tail_of(targets), Sample.of(targets), np.repeat([0, 1, 1, 1, 1], 40)
    apart, in_tens, all_right = (
        np.ptp(tail.intervals(sample, answers, np.arange(200) // size)["micro_accuracy"])
        for answers, size in ((chosen, 1), (chosen, 10), (targets, 1))
    )
    assert apart == pytest.approx(2 * 1.96 * (0.7 * 0.3 / 200) ** 0.5, rel=0.15)
    assert in_tens > 2.5 * apart and all_right == pytest.approx(3.84 / 203.84, rel=0.01)


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4), st.floats(0.1, 3)), min_size=1))
def test_weighted_scores_are_scikit_learns(rows):
    targets, chosen, weights = map(np.array, zip(*rows, strict=True))
    metrics = classification_metrics(targets, chosen, weights)
    for name, average in (("micro_accuracy", "micro"), ("weighted_f1", "weighted")):
        expected = f1_score(targets, chosen, average=average, sample_weight=weights, zero_division=0)
        assert metrics[name] == pytest.approx(expected)


def test_a_heavy_wrong_row_raises_the_limit():
    rows = Predictions(np.zeros(400), np.arange(400) == 200, np.linspace(1, 0.6, 400))
    heavy = rows._replace(weights=np.where(rows.is_right, 1.0, 100.0))
    assert min_confidence(confidence_limits(rows), 0.9) < 0.62
    assert min_confidence(confidence_limits(heavy), 0.9) > 0.8
    assert acceptance(0, 0.9, heavy)["precision"] == pytest.approx(399 / 499)
