import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pgmwn_fast import Categorizer, add_categories, export, predict, remove_categories, train
from pgmwn_fast.data.demo import demo_catalogue
from tests.runs import SAVED, contents, read_csv, run, write_csv

DEMO = demo_catalogue(600, seed=1)
TITLES, LABELS = np.array(DEMO.titles, object), np.array(DEMO.labels, object)
CABLES = [title for title in DEMO.titles if any(word in title for word in (" cable", " lead", " cord"))]


@pytest.fixture(scope="module")
def no_cables(encoder, tmp_path_factory):
    is_kept, folder = (LABELS != "Cables") & ~np.isin(TITLES, CABLES), tmp_path_factory.mktemp("no_cables")
    Categorizer(encoder, learning_rate=3e-3, epochs=5).fit(TITLES[is_kept], LABELS[is_kept]).save(folder)
    return folder


def test_a_few_titles_teach_a_category_and_the_others_keep_theirs(no_cables, tmp_path):
    model, others = Categorizer.load(no_cables), TITLES[~np.isin(TITLES, CABLES)]
    before = model.predict(others)
    model.add_categories({"Cables": CABLES[:8]}).save(tmp_path)
    for changed in (model, Categorizer.load(tmp_path)):
        assert (changed.predict(CABLES[8:]) == "Cables").mean() > 0.7
        assert (changed.predict(others) == before).mean() > 0.95
        assert changed.classes_.tolist() == sorted({*LABELS})
        assert (changed.classes_[changed.predict_proba(TITLES).argmax(1)] == changed.predict(TITLES)).all()


@given(st.sets(st.sampled_from(sorted({*LABELS} - {"Cables"})), min_size=1, max_size=5), st.integers(0, 3))
def test_the_odds_among_the_other_categories_never_change(no_cables, gone, titles):
    model = Categorizer.load(no_cables)
    classes, before = model.classes_, model.predict_proba(TITLES[:20])
    model.add_categories({"Cables": CABLES[:titles], "=Zips": None}).remove_categories(
        [*gone, "cables ", "=zips"]
    )
    is_kept = ~np.isin(classes, list(gone))
    assert model.classes_.tolist() == classes[is_kept].tolist()
    expected = before[:, is_kept] / before[:, is_kept].sum(1, keepdims=True)
    assert model.predict_proba(TITLES[:20]) == pytest.approx(expected, abs=1e-4)


def test_codes_stay_numbers_and_are_read_by_their_descriptions(encoder):
    rows = np.flatnonzero(np.isin(LABELS, ["Mugs", "T-Shirts"]) & ~np.isin(TITLES, CABLES))
    model = Categorizer(encoder, learning_rate=3e-3, epochs=5).fit(
        TITLES[rows], np.where(LABELS[rows] == "Mugs", 10, 30)
    )
    model.add_categories({20: CABLES[:5]}, descriptions={20: "Cables"}).remove_categories(10)
    assert repr(model.classes_.tolist()) == "[20, 30]" and model.predict(CABLES[:1]).tolist() == [20]
    assert model.card_.reading.descriptions == {"20": "Cables"}
    with pytest.raises(ValueError, match="numbers such as 20"):
        model.add_categories(["Zips"])


@pytest.mark.parametrize(
    ("change", "names", "message"),
    [
        ("add_categories", ["MUGS "], "already has the category 'Mugs'"),
        ("add_categories", {"Zips": [], "zips": []}, "given twice"),
        ("add_categories", [" "], "name must have"),
        ("add_categories", {}, "no category"),
        ("remove_categories", ["Mug"], "Did you mean 'Mugs'"),
        ("remove_categories", ["Mugs", "mugs"], "given twice"),
        ("remove_categories", sorted({*LABELS} - {"Cables", "Mugs"}), "at least 2"),
    ],
)
def test_a_refused_change_changes_nothing(change, names, message, no_cables):
    model = Categorizer.load(no_cables)
    before = model.predict_proba(TITLES[:5])
    with pytest.raises(ValueError, match=message):
        getattr(model, change)(names)
    assert (model.predict_proba(TITLES[:5]) == before).all()


def test_the_commands_make_copies(no_cables, tmp_path):
    rows = [
        ("Name", "Category"),
        *((title, "Cables") for title in CABLES[:8]),
        ("", "Zips"),
        ("a lead", "cables"),
    ]
    before, data = contents(no_cables), write_csv(tmp_path / "new.csv", rows)
    assert (
        run(add_categories, "--model", no_cables, "--data", data, "--name", "Hats", "--out", tmp_path / "a")
        == 0
    )
    assert run(remove_categories, "--model", tmp_path / "a", "--name", "Mugs", "--out", tmp_path / "b") == 0
    categories = json.loads((tmp_path / "b/model.json").read_text())["categories"]
    assert categories[-3:] == ["Hats", "Cables", "Zips"] and "Mugs" not in categories
    assert run(predict, "--model", tmp_path / "b", "--data", data, "--out", tmp_path / "out.csv") == 0
    assert {row["predicted_category"] for row in read_csv(tmp_path / "out.csv")[:8]} == {"Cables"}
    assert contents(no_cables) == before


def test_no_command_changes_a_model_in_place(no_cables, tmp_path, capsys):
    model = shutil.copytree(no_cables, tmp_path / "model")
    (tmp_path / "link").symlink_to(model)
    for command, *options in [
        (add_categories, "--name", "Hats", "--model"),
        (remove_categories, "--name", "Mugs", "--model"),
        (export, "--model"),
        (train, "--init-from"),
    ]:
        assert run(command, *options, model, "--out", tmp_path / "link", "--overwrite") == 1
        assert "choose another" in capsys.readouterr().err
    assert contents(model) == contents(no_cables)


def test_a_model_of_format_1_takes_categories():
    model = Categorizer.load(SAVED / "format_1/model").add_categories({"Tents": ["dome tent"]})
    assert model.predict(["dome tent"]).tolist() == ["Tents"]


def test_a_head_that_reads_no_names_can_only_lose_categories(encoder):
    model = Categorizer(encoder, method="ce", max_steps=2).fit(TITLES, LABELS)
    kept = model.predict_proba(TITLES[:5])[:, 1:]
    assert model.remove_categories(model.classes_[0]).predict_proba(TITLES[:5]) == pytest.approx(
        kept / kept.sum(1, keepdims=True), abs=1e-5
    )
    with pytest.raises(ValueError, match="--init-from"):
        model.add_categories(["Hats"])
