"""Models of several text columns, on categories that are paths."""

import logging
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from examples.onnx_predict import OnnxCategorizer
from pgmwn_fast import Categorizer, predict, train
from pgmwn_fast.data.catalogue import read_catalogue
from pgmwn_fast.data.demo import demo_catalogue
from pgmwn_fast.data.fields import FILLED_CHARACTERS, fields_of, title_place
from pgmwn_fast.data.reading import Reading
from pgmwn_fast.errors import UserError
from pgmwn_fast.models.saved import read_card
from pgmwn_fast.pipeline import inputs
from tests.pipeline.test_resume import interrupt
from tests.runs import metrics_of, read_csv, run

COLUMNS = ["description", "title", "brand"]
# It fills the encoder's text, so the product is named only where the n-gram model alone reads.
CHATTER = "classic compact premium lightweight everyday durable slim travel " * 2


def products(rows, seed=0):
    """Every other title says nothing of the product."""
    demo = demo_catalogue(rows, seed)
    return pd.DataFrame(
        {
            "title": [title if row % 2 else "premium gift box" for row, title in enumerate(demo.titles)],
            "brand": [title.split()[0] for title in demo.titles],
            "description": [f"<p>{CHATTER}</p><b>{title}</b>" for title in demo.titles],
            "category": [f"Aisle {len(label) % 3} > {label}" for label in demo.labels],
        }
    )


def saved(frame, path):
    frame.to_csv(path, index=False)
    return path


@pytest.fixture(scope="module")
def folder(encoder, tmp_path_factory):
    out = tmp_path_factory.mktemp("fields")
    options = "--data", saved(products(600), out / "data.csv"), "--text-column", *COLUMNS, "--max-steps", 3
    assert run(train, *options, "--encoder", encoder, "--out", out / "model") == 0
    return out / "model"


@pytest.fixture(scope="module")
def model(folder):
    return Categorizer.load(folder)


@pytest.fixture(scope="module")
def served(model, tmp_path_factory):
    model.export(out := tmp_path_factory.mktemp("onnx"))
    return OnnxCategorizer(out)


@pytest.mark.parametrize(
    ("names", "place"),
    [
        (COLUMNS, 1),
        (["brand_name", "productDisplayName"], 1),
        (["name", "Title"], 1),
        (["brand", "a", "b"], 1),
    ],
)
def test_the_title_is_found_by_its_name(names, place):
    assert title_place(names) == place


@given(
    st.text("abc d", min_size=1).filter(str.strip),
    st.lists(st.integers(0, 200).map(lambda words: "xy z " * words), max_size=3),
)
def test_details_never_cut_the_title_and_fill_it_up_only_so_far(title, others):
    found = fields_of([*others, title], len(others))
    assert found.title.startswith(title.strip())
    assert len(found.title) <= max(len(title.strip()), FILLED_CHARACTERS + 1)
    assert found == fields_of([title, *others], 0)


def test_each_field_is_cleaned_alone_and_a_long_one_comes_last():
    found = fields_of([None, "long " * 900, "<b>big</b> <!-- open", ["x", "y"], "-"], 0)
    assert found.details.startswith("big x y long") and found.title.startswith("big x y long")


def test_a_description_answers_where_the_title_cannot(model):
    new = products(200, seed=1)[::2]
    assert model.score(new, new.category) > 0.7 > 0.4 > model.score(new.title, new.category)


def test_an_absent_column_counts_as_empty_but_the_title_is_needed(folder, model, tmp_path, capsys):
    new = products(200, seed=1)[1::2]
    options = "--model", folder, "--out", tmp_path / "out.csv", "--overwrite", "--data"
    assert run(predict, *options, saved(new[["title"]], tmp_path / "new.csv")) == 0
    assert "no column 'description'" in capsys.readouterr().err
    found = [row["predicted_category"] for row in read_csv(tmp_path / "out.csv")]
    for same in (new.assign(description=None, brand=""), new[["title"]], new.title):
        assert model.predict(same).tolist() == found
    assert np.mean(found == new.category) > 0.7
    assert run(predict, *options, saved(new[["description"]], tmp_path / "new.csv")) != 0
    with pytest.raises(ValueError, match="no column 'title'"):
        model.predict(new[["description"]])


cells = st.sampled_from(["", "-", "tea cup", "<i>usb-c cable</i> <!--", CHATTER * 9, "&amp;lt;b&amp;gt;mug"])


@given(st.lists(st.tuples(cells, cells, cells), min_size=1, max_size=4))
def test_onnx_reads_the_fields_alike(model, served, rows):
    texts, details = zip(*(served.divided(title, [first, last]) for first, title, last in rows), strict=True)
    found = served.probabilities(texts, details)[:, np.argsort(served.serving["categories"])]
    assert found == pytest.approx(model.predict_proba(pd.DataFrame(rows, columns=COLUMNS)), abs=1e-4)


def test_a_run_that_began_with_its_columns_joined_goes_on_so(encoder, tmp_path, monkeypatch):
    """Formats 1 and 2 joined them."""
    options = ["--data", saved(products(150), tmp_path / "data.csv"), "--text-column", *COLUMNS]
    options += ["--encoder", encoder, "--max-steps", 8, "--out", tmp_path / "model"]
    with monkeypatch.context() as patch:
        patch.setattr(inputs, "_corrected", lambda data, _: replace(data, fields=None))
        interrupt(monkeypatch, *options)
    assert run(train, *options, "--resume") == 0
    assert not read_card(tmp_path / "model").reading.detail_columns
    joined, new = Categorizer.load(tmp_path / "model"), products(9)[COLUMNS]
    assert np.array_equal(joined.predict_proba(new), joined.predict_proba(new.agg(" ".join, axis=1)))


@pytest.mark.parametrize(
    "repeat",
    [
        lambda labels: labels.str.upper().str.replace(" > ", "/"),
        lambda labels: labels.str.partition(" > ")[2],
        lambda labels: pd.factorize(labels)[0] + 100,
    ],
    ids=["path", "leaf", "code"],
)
def test_a_column_that_repeats_the_label_is_refused_and_never_advised(repeat, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    frame = products(400).sort_values("category")
    frame = frame.assign(
        other=repeat(frame.category), aisle=frame.category.str[:7] + " left", stock="in stock"
    )
    path = saved(frame.drop(columns="brand"), tmp_path / "data.csv")
    with pytest.raises(UserError, match="'other' repeats the label"):
        read_catalogue(path, Reading(["title", "other"]))
    with pytest.raises(ValueError, match="'other' repeats the label"):
        Categorizer(text_columns=["title", "other"]).fit(frame, frame.category)
    read_catalogue(path)
    assert (
        "look useful too: 'description'. " in caplog.text and "--text-column title description" in caplog.text
    )


def test_scores_by_level_are_in_the_metrics_and_the_report(folder, model):
    new = products(200, seed=1)
    new.loc[:20, "category"] = "Aisle 1 > Unseen"
    metrics, predicted = model.evaluate(new, new.category).metrics, pd.Series(model.predict(new))
    top, leaves = metrics.pop("levels")
    assert top["micro_accuracy"] == pytest.approx(np.mean(predicted.str[:7] == new.category.str[:7]))
    assert leaves == pytest.approx(metrics | {"level": 2})

    estimated = metrics_of(folder)["test"]
    top, leaves = estimated.pop("levels")
    assert (
        leaves == pytest.approx(estimated | {"level": 2}) and top["micro_accuracy"] > leaves["micro_accuracy"]
    )
    page, rows = (folder / "report.html").read_text(), products(600).category
    assert f"<span>Aisle 1</span><span>{rows.str.startswith('Aisle 1').sum()}</span>" in page
    assert f"<span>Mugs</span><span>{(rows == 'Aisle 1 > Mugs').sum()}</span>" in page


def test_categories_with_parents_can_be_added_and_removed(folder, tmp_path):
    model, new = Categorizer.load(folder), products(50, seed=1)
    before = pd.DataFrame(model.predict_proba(new), columns=model.classes_)
    model.add_categories({"Aisle 1 > Odds": ["gift gift gift"]}).remove_categories(["Aisle 1 > Mugs"])
    model.save(tmp_path)
    model = Categorizer.load(tmp_path)
    assert model.predict(["gift gift gift"]) == ["Aisle 1 > Odds"]
    kept = before.columns.drop("Aisle 1 > Mugs")
    after = pd.DataFrame(model.predict_proba(new), columns=model.classes_)[kept].to_numpy()
    expected = before[kept].to_numpy()
    assert after / after.sum(1)[:, None] == pytest.approx(expected / expected.sum(1)[:, None], abs=1e-4)
