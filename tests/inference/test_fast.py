"""`predict --fast`: int8 products, and the n-gram model's shortcut."""

import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from pgmwn_fast import Categorizer, predict, train
from pgmwn_fast.data.demo import demo_catalogue
from pgmwn_fast.data.labels import category_indices
from pgmwn_fast.data.texts import Texts
from pgmwn_fast.inference.new_rows import Sample
from pgmwn_fast.inference.predictor import Predictor
from pgmwn_fast.inference.shortcut import fit_shortcut
from pgmwn_fast.models.classifier import Classifier
from pgmwn_fast.ops import extension
from pgmwn_fast.ops._encoder.int8 import has_int8
from tests.runs import SAVED, read_csv, run, write_csv


@pytest.fixture(scope="module")
def new_rows():
    demo = demo_catalogue(3000, seed=1)
    return list(demo.titles), np.array(demo.labels)


@pytest.fixture(scope="module")
def trained(trained, data, tmp_path_factory):
    """A shortcut needs more validation rows than the usual model has."""
    folder, valid = tmp_path_factory.mktemp("fast"), demo_catalogue(1500, seed=2)
    write_csv(folder / "valid.csv", [("title", "category"), *zip(valid.titles, valid.labels, strict=True)])
    options = "--init-from", trained, "--valid", folder / "valid.csv", "--max-steps", 1
    options += (
        "--method",
        "pgmwn-ldam:no-soft-labels",
    )  # or the n-gram model could answer every row of the demo
    assert run(train, "--data", data, "--out", folder / "model", *options) == 0
    return folder / "model"


@pytest.fixture(scope="module")
def fast(trained):
    return Categorizer.load(trained, "cpu", fast=True)


@pytest.fixture
def encoded_rows(monkeypatch):
    counts, embeddings = [], Classifier.embeddings
    monkeypatch.setattr(
        Classifier, "embeddings", lambda model, texts: counts.append(len(texts)) or embeddings(model, texts)
    )
    return counts


def test_it_spares_the_encoder_many_rows_and_keeps_accuracy_calibration_and_precision(
    trained, fast, new_rows, encoded_rows
):
    titles, labels = new_rows
    columns = fast.categorize(titles, min_precision=0.8)
    assert 0 < sum(encoded_rows) < 0.7 * len(titles)
    is_right, accepted = columns["predicted_category"] == labels, ~columns["needs_review"]
    assert is_right.mean() >= Categorizer.load(trained, "cpu").score(titles, labels) - 0.005
    assert abs(columns["confidence"].mean() - is_right.mean()) < 0.04
    assert accepted.mean() > 0.5 and is_right[accepted].mean() >= 0.78


def test_an_answer_does_not_depend_on_the_rows_sent_with_it(fast, new_rows):
    titles = new_rows[0][:60]
    alone = np.concatenate([fast.predict_proba([title]) for title in titles])
    np.testing.assert_allclose(
        fast.predict_proba(titles), alone, atol=1e-4 if has_int8(torch.ones(1)) else 0.03
    )


def test_a_text_with_no_known_word_reaches_the_encoder(trained, encoded_rows):
    Predictor.load(trained, "cpu", amp=False, fast=True).answers(Texts([""]))
    assert encoded_rows == [1]


def test_the_command_answers_as_python_does_and_by_the_shortcuts_own_limits(
    trained, fast, new_rows, tmp_path
):
    titles, out = new_rows[0][:200], tmp_path / "out.csv"
    data = write_csv(tmp_path / "in.csv", [("title",), *zip(titles)])
    options = "--fast", "--device", "cpu", "--min-precision", 0.8
    assert run(predict, "--model", trained, "--data", data, "--out", out, *options) == 0
    expected, records = fast.categorize(titles, min_precision=0.8), read_csv(out)
    assert [float(record["confidence"]) for record in records] == pytest.approx(
        expected["confidence"], abs=1e-4
    )
    assert [record["needs_review"].lower() == "true" for record in records] == expected[
        "needs_review"
    ].tolist()
    limits = Predictor.load(trained, "cpu", False, fast=True).confidence_limits
    assert limits == fast.card_.shortcut.confidence_limits != fast.card_.confidence_limits


def test_few_rows_or_a_poor_ngram_model_earn_a_smaller_shortcut_or_none(trained, new_rows):
    predictor = Predictor.load(trained, "cpu", amp=False)
    rows, sample = (
        predictor.encode(Texts(new_rows[0])),
        Sample.of(category_indices(new_rows[1], predictor.card.categories)),
    )
    assert fit_shortcut(predictor, rows, sample.select(slice(100))) is None
    good, model = fit_shortcut(predictor, rows, sample), predictor.model
    model.ngrams = model.ngrams.of_categories(np.roll(np.arange(len(model.card.categories)), 1))
    model.card = replace(model.card, ngram_weight=1e-6)
    assert fit_shortcut(predictor, rows, sample).min_margin > good.min_margin + 1


def test_a_changed_list_of_categories_ends_the_shortcut(trained):
    assert Categorizer.load(trained, "cpu", fast=True).add_categories(["Air Fryers"]).card_.shortcut is None


@pytest.mark.skipif(not has_int8(torch.ones(1)), reason="needs the int8 kernel")
@pytest.mark.parametrize("folder", ["format_1", "format_2"])
def test_an_older_model_gets_the_int8_products(folder, new_rows):
    usual, fast = (Predictor.load(SAVED / folder / "model", "cpu", False, fast) for fast in (False, True))
    exact, found = (predictor.encode(Texts(new_rows[0][:100])).embeddings for predictor in (usual, fast))
    assert fast.card.shortcut is None and 1e-4 < (found - exact).norm() / exact.norm() < 0.02


@pytest.mark.skipif("avx2" not in extension.runnable_cpu_builds(), reason="needs AVX2")
@pytest.mark.parametrize(("instructions", "takes_int8"), [("avx2", "True"), ("default", "False")])
def test_int8_needs_avx2_and_no_more(instructions, takes_int8):
    program = (
        "import torch; from pgmwn_fast.ops._encoder.int8 import has_int8; print(has_int8(torch.ones(1)))"
    )
    environment = os.environ | {"ATEN_CPU_CAPABILITY": instructions}
    assert (
        subprocess.check_output([sys.executable, "-c", program], env=environment, text=True).strip()
        == takes_int8
    )
