import json
import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.base import clone, is_classifier
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_score

from pgmwn_fast import Categorizer, predict
from pgmwn_fast.data.demo import demo_catalogue
from pgmwn_fast.data.reading import Reading
from pgmwn_fast.estimator.inputs import texts_of
from tests.runs import read_csv, run

DEMO = demo_catalogue(400)
TITLES, IS_SHIRT = zip(
    *(
        (title, label == "T-Shirts")
        for title, label in zip(DEMO.titles, DEMO.labels, strict=True)
        if label in ("T-Shirts", "Phone Cases")
    ),
    strict=True,
)


@pytest.fixture
def quick(encoder):
    return Categorizer(encoder, max_steps=4, learning_rate=3e-3, device="cpu")


def test_it_gives_what_the_commands_give(encoder, data, trained, tmp_path):
    frame = pd.read_csv(data, keep_default_na=False)
    model = Categorizer(encoder, learning_rate=3e-3, epochs=5).fit(frame, frame["category"])
    model.save(tmp_path / "model")
    assert model.metrics_["test"] == json.loads((trained / "metrics.json").read_text())["test"]
    audit = read_csv(trained / "label_audit.csv")
    assert model.audit_["row"].tolist() == [int(line["row"]) for line in audit]
    assert model.audit_["suggested_category"].tolist() == [line["suggested_category"] for line in audit]
    assert list(pd.DataFrame(model.audit_)) == list(read_csv(tmp_path / "model" / "label_audit.csv")[0])[:-1]
    model.write_report(tmp_path / "page.html")
    assert (tmp_path / "page.html").read_bytes() == (tmp_path / "model" / "report.html").read_bytes()

    assert run(predict, "--model", tmp_path / "model", "--data", data, "--out", tmp_path / "out.csv") == 0
    written, loaded = pd.read_csv(tmp_path / "out.csv")[4:], Categorizer.load(trained)
    assert loaded.predict(frame[4:]).tolist() == written["predicted_category"].tolist()
    assert loaded.predict_proba(frame[4:]).max(1) == pytest.approx(written["confidence"].to_numpy(), abs=2e-4)


@pytest.mark.parametrize(
    "labels",
    [
        np.where(IS_SHIRT, 10, 9).astype(np.int16),
        list(IS_SHIRT),
        np.where(IS_SHIRT, "007", "NA"),
        pd.Series([None, *np.where(IS_SHIRT, 2, -1)[1:]], dtype="Int64"),
        pd.Series([np.nan, *np.where(IS_SHIRT, 2, 1)[1:]]),
        pd.Series(np.where(IS_SHIRT, "Tops>Tees", "cases"), dtype="category"),
    ],
)
def test_labels_keep_their_type_through_fit_save_and_load(labels, quick, tmp_path):
    given = pd.Series(labels)[1:].tolist()
    quick.fit(TITLES, labels).save(tmp_path / "model")
    for model in (quick, Categorizer.load(tmp_path / "model", "cpu"), pickle.loads(pickle.dumps(quick))):
        assert repr(model.classes_.tolist()) == repr(sorted(set(given)))
        assert model.classes_.dtype == quick.classes_.dtype
        predictions, probabilities = model.predict(TITLES), model.predict_proba(TITLES)
        assert (model.classes_[probabilities.argmax(1)] == predictions).all()
        assert probabilities.sum(1) == pytest.approx(1, abs=1e-12)
        assert probabilities == pytest.approx(quick.predict_proba(TITLES), abs=1e-5)
        assert model.score(TITLES[1:], given) > 0.75


def test_it_works_inside_scikit_learn(quick):
    assert is_classifier(quick) and clone(quick).get_params() == quick.get_params()
    with pytest.raises(NotFittedError):
        quick.predict(TITLES)
    frame = pd.DataFrame({"price": 1.5, "Product Name": TITLES})
    assert cross_val_score(quick, frame, np.array(IS_SHIRT), cv=2, scoring="roc_auc").min() > 0.75
    search = GridSearchCV(quick, {"batch_size": np.array([16])}, cv=2, error_score="raise").fit(
        TITLES, IS_SHIRT
    )
    assert json.dumps(search.best_estimator_.metrics_["settings"]["batch_size"]) == "16"
    assert search.predict([]).shape == (0,) and search.predict_proba([]).shape == (0, 2)


def test_spellings_of_a_label_answer_in_the_commonest(quick):
    labels = ["TEES ", *np.where(IS_SHIRT, "Tees", "Cases").tolist()[1:]]
    quick.fit(TITLES, labels, valid=(TITLES[:9], labels[:9]))
    assert quick.metrics_["categories"] == 2 and quick.metrics_["test"] is None
    assert set(quick.predict([*TITLES, "", None])) == {"Tees", "Cases"}


@pytest.mark.parametrize(
    ("X", "y", "message"),
    [
        ("one title", ["a"], "X must have an entry per product"),
        (["mug", "tee"], ["a"], "one label per title"),
        (["mug", "tee"], ["a", 1], "all text or all numbers"),
        (["mug", "tee"], [["a", "b"], ["a", "c"]], "one value per product"),
        (pd.DataFrame({"a": ["mug"], "b": ["tee"]}), ["a"], "choose with text_columns"),
    ],
)
def test_wrong_input_is_named(X, y, message, quick):
    with pytest.raises(ValueError, match=message):
        quick.fit(X, y)


@given(st.lists(st.none() | st.text(), min_size=1))
def test_every_container_gives_the_same_titles(titles):
    series = pd.Series(titles, index=range(len(titles), 0, -1), dtype="string")
    frames = [series.to_frame(), pd.DataFrame({"category": "x", "Title": series})]
    for container in (titles, np.array(titles, dtype=object)[:, None], series, *frames):
        assert texts_of(container, Reading())[0].titles == [(title or "").strip() for title in titles]


def test_reviews_go_round_in_memory_and_keep_the_labels_type(encoder):
    demo = demo_catalogue(150)
    labels = 10 * np.unique(demo.labels, return_inverse=True)[1]
    labels[0] = 999  # a category that the review empties
    model = Categorizer(encoder, max_steps=2).fit(demo.titles, labels)
    queue = model.review_queue_
    queue.loc[queue.row == 1, "reviewed_category"] = 20
    queue.loc[queue.row == 2, "reviewed_category"] = "Uncategorized"

    model.fit(demo.titles, labels, corrections=queue)
    again = model.review_queue_.dropna(subset="reviewed_category")
    assert again[["row", "category", "reviewed_category"]].values.tolist() == [
        [1, 20, 20],
        [2, None, "Uncategorized"],
    ]
    assert model.metrics_["label_model"]["reviews"] == 1 and 999 not in model.predict(demo.titles)
    with pytest.raises(ValueError, match="no category filled in"):
        model.fit(demo.titles, labels, corrections=queue.assign(reviewed_category=None))
