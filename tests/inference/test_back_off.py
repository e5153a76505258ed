import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pgmwn_fast import predict, train
from pgmwn_fast.data.demo import demo_catalogue
from pgmwn_fast.data.reading import Reading
from pgmwn_fast.inference.acceptance import confidence_limits, is_accepted, min_confidence
from pgmwn_fast.inference.back_off import CategoryTree, fit_parent_limits, parent_limit
from pgmwn_fast.inference.metrics import Predictions
from tests.runs import SAVED, read_csv, run, write_csv


@pytest.mark.parametrize(
    ("categories", "reading", "expected"),
    [
        (["A>B>x", "a > b > y", "A>C>z", "D"], Reading(), ["A>B", "A", None]),
        (["A/B/x", "A/B/y", "A/C\\/E/z", "D"], Reading(category_separator="/"), ["A/B", "A", None]),
        (
            "1234",
            Reading(descriptions={"1": "A > B > x", "2": "A > B > y", "3": "A > z"}),
            ["A > B", "A", None],
        ),
    ],
)
def test_the_deepest_sure_parent_is_written_as_in_the_labels(categories, reading, expected):
    probabilities = torch.tensor([[0.5, 0.4, 0.05, 0.05], [0.5, 0.1, 0.35, 0.05], [0.2, 0.1, 0.1, 0.6]])
    assert CategoryTree(categories, reading).accepted(probabilities, 0.85) == expected


@given(st.integers(0, 99), st.sampled_from([0.8, 0.9, 0.95]))
def test_all_answers_together_keep_the_precision_on_new_rows(seed, precision):
    torch.manual_seed(seed)
    categories = [f"{number // 9} > {number // 3} > {number}" for number in range(27)]
    logits = sum(2.5 * torch.randn(6000, 27 // size).repeat_interleave(size, 1) for size in (9, 3, 1))
    probabilities, tree = logits.softmax(1), CategoryTree(categories, Reading())
    truth, (confidences, best) = torch.multinomial(probabilities, 1)[:, 0].numpy(), probabilities.max(1)
    labels, found = (
        [categories[index] for index in truth],
        Predictions(truth, best.numpy(), confidences.numpy()),
    )

    fitted = Predictions(*(column[:3000] for column in found[:3]))
    limits = confidence_limits(fitted)
    of_parents = fit_parent_limits(
        tree, [probabilities[:3000]], labels[:3000], fitted.is_right, fitted.counts, limits
    )
    is_full = is_accepted(found.confidences, min_confidence(limits, precision))
    parents = tree.accepted(probabilities, parent_limit(of_parents, precision))
    is_right = [
        found.is_right[row] if is_full[row] else labels[row].startswith(f"{parents[row]} >")
        for row in range(3000, 6000)
        if is_full[row] or parents[row]
    ]
    assert np.mean(is_right) > precision - 0.025 and len(is_right) > is_full[3000:].sum() + 60


def test_predict_backs_off_where_two_leaves_cannot_be_told_apart(encoder, tmp_path, capsys):
    demo = demo_catalogue(600)
    rows = [
        (title, f"{'Home' if 'mug' in title else 'Other'} >> {'ab'[number % 2]}")
        for number, title in enumerate(demo.titles)
    ]
    data, model = write_csv(tmp_path / "shop.csv", [("title", "category"), *rows]), tmp_path / "model"
    assert run(train, "--data", data, "--encoder", encoder, "--max-steps", 4, "--out", model) == 0
    new = write_csv(
        tmp_path / "new.csv", [("title",), (next(title for title, _ in rows if "mug" not in title),), ("--",)]
    )
    options = "--data", new, "--out", tmp_path / "out.csv", "--overwrite", "--back-off"
    for further in ([], ["--fast"], ["--valid", data]):
        assert run(predict, "--model", model, *options, "--min-precision", 0.9, *further) == 0
        first, empty = (line["accepted_category"] for line in read_csv(tmp_path / "out.csv"))
        assert first.startswith("Other") and empty == "" and (first == "Other" or "--valid" in further)

    assert run(predict, "--model", model, *options) == 1
    assert "--back-off needs --min-precision" in capsys.readouterr().err
    assert run(predict, "--model", SAVED / "format_2/model", *options, "--min-precision", 0.7) == 1
    assert "no limits for backing off" in capsys.readouterr().err
