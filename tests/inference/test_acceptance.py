import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest, norm
from sklearn.metrics import precision_recall_fscore_support

from pgmwn_fast import Categorizer, evaluate, predict, remove_categories
from pgmwn_fast.inference.acceptance import acceptance, confidence_limits, min_confidence
from pgmwn_fast.inference.metrics import Predictions
from tests.runs import SAVED, read_csv, run, write_csv


@given(st.integers(1, 300), st.integers(0, 1000), st.sampled_from([0.5, 0.75, 0.9, 0.95]))
def test_the_limit_is_the_lowest_whose_wilson_bound_reaches_the_precision(size, seed, wanted):
    generator = np.random.default_rng(seed)
    confidences = generator.integers(0, 21, (2, size)) / 20
    is_right = generator.random((2, size)) < confidences + 0.3
    fitted, checked = (
        Predictions(np.ones(size), *columns) for columns in zip(is_right, confidences, strict=True)
    )

    def bound(rows):
        return binomtest(rows.sum(), len(rows)).proportion_ci(2 * norm.cdf(1) - 1, "wilson").low + 1e-12

    limits = [
        limit
        for limit in set(confidences[0])
        if bound(is_right[0][confidences[0] >= limit]) >= wanted and (confidences[0] > limit).mean() < 0.98
    ]
    level = acceptance(min_confidence(confidence_limits(fitted), wanted), wanted, checked)
    assert level["min_confidence"] == min(limits, default=None)
    accepted = is_right[1][confidences[1] >= min(limits, default=2)]
    assert (level["accepted_rows"], level["precision"]) == (
        len(accepted),
        accepted.mean() if len(accepted) else None,
    )


def test_predict_evaluate_and_python_flag_the_same_rows(trained, data, tmp_path, capsys):
    options = ["--model", trained, "--data", data, "--min-precision", 0.8]
    assert run(predict, *options, "--out", tmp_path / "out.csv", "--exact") == 0
    rows = read_csv(tmp_path / "out.csv")
    assert (rows[1]["predicted_category"], rows[1]["needs_review"]) == ("", "true")
    accepted = [row for row in rows if row["needs_review"] == "false" and row["category"]]
    assert 0 < len(accepted) < len(rows) - 2
    capsys.readouterr()
    assert run(evaluate, *options) == 0
    reached = json.loads(capsys.readouterr().out)["acceptance"]
    assert reached["accepted_rows"] == len(accepted)
    assert (
        reached["precision"]
        == np.mean([row["predicted_category"] == row["category"] for row in accepted])
        > 0.8
    )

    answers = Categorizer.load(trained).categorize([row["title"] for row in rows], min_precision=0.8)
    assert answers["predicted_category"].tolist() == [row["predicted_category"] or None for row in rows]
    assert answers["needs_review"].tolist() == [row["needs_review"] == "true" for row in rows]


def test_a_title_with_no_words_gets_no_prediction(trained, tmp_path):
    titles = [" ", "<p>&nbsp;</p>", "--", "\u200b", "mug"]
    data = write_csv(tmp_path / "in.csv", [("id", "title"), *enumerate(titles)])
    assert run(predict, "--model", trained, "--data", data, "--out", tmp_path / "out.csv") == 0
    assert [bool(row["predicted_category"]) for row in read_csv(tmp_path / "out.csv")] == [False] * 4 + [True]
    assert np.isnan(Categorizer.load(trained).categorize([*titles, None])["confidence"]).sum() == 5


def test_limits_that_a_model_lacks_come_from_valid(trained, data, tmp_path, capsys):
    old = SAVED / "format_1"
    for models, valid in (([old / "model"], old / "items.csv"), ([trained, trained], data)):
        options = ["--model", *models, "--data", valid, "--out", tmp_path / "out.csv", "--overwrite"]
        options += ["--label-column", "category"]
        assert run(predict, *options, "--min-precision", 0.7) == 1
        assert "--valid" in capsys.readouterr().err
        assert run(predict, *options, "--min-precision", 0.7, "--valid", valid) == 0
        assert np.mean([row["needs_review"] == "false" for row in read_csv(tmp_path / "out.csv")]) > 0.5
    assert run(predict, *options, "--min-precision", 0.9999, "--valid", data) == 0
    assert "every row needs a review" in capsys.readouterr().err
    assert run(predict, *options, "--min-precision", 95, "--valid", data) == 1
    assert "such as 0.9" in capsys.readouterr().err


def test_two_models_side_by_side_and_by_category(trained, data, tmp_path, capsys):
    assert run(remove_categories, "--model", trained, "--name", "Mugs", "--out", tmp_path / "less") == 0
    capsys.readouterr()
    options = ["--model", trained, "--against", tmp_path / "less", "--data", data]
    assert run(evaluate, *options, "--out", tmp_path / "scores.csv") == 0
    printed, lines = json.loads(capsys.readouterr().out), read_csv(tmp_path / "scores.csv")

    titles, labels = zip(
        *((row["title"], row["category"]) for row in read_csv(data) if all(row.values())), strict=True
    )
    gain = (printed["only_model_right"] - printed["only_against_right"]) / len(titles)
    assert printed["difference"]["micro_accuracy"] == pytest.approx(gain) and printed["p_value"] < 0.001
    for prefix, folder in (("", trained), ("against_", tmp_path / "less")):
        expected = precision_recall_fscore_support(
            labels,
            Categorizer.load(folder).predict(titles),
            average=None,
            labels=[line["category"] for line in lines],
            zero_division=0,
        )
        for column, values in zip(
            (f"{prefix}precision", f"{prefix}recall", f"{prefix}f1", "rows"), expected, strict=True
        ):
            assert [float(line[column] or 0) for line in lines] == pytest.approx(values, abs=1e-4)
    assert max(lines, key=lambda line: float(line["f1_difference"]))["category"] == "Mugs"
