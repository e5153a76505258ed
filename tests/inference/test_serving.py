import json
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from examples.onnx_predict import OnnxCategorizer
from pgmwn_fast import Categorizer, export, train
from pgmwn_fast.data.demo import demo_catalogue
from tests.runs import run
from tests.tiny import save_tiny_encoder

TITLES = [
    *demo_catalogue(60, seed=2).titles,
    "mug " * 200,
    "<b>tea</b> &amp;amp; cup cup",
    "unknown words",
    "x",
]
EXAMPLE = Path(__file__).parents[2] / "examples/onnx_predict.py"


@pytest.fixture(scope="module")
def model(trained):
    return Categorizer.load(trained).add_categories({"Odds": ["unknown words", "x mug x"]})


@pytest.fixture(scope="module")
def exported(model, tmp_path_factory):
    model.save(saved := tmp_path_factory.mktemp("saved"))
    assert run(export, "--model", saved, "--out", saved / "onnx") == 0
    return saved / "onnx"


@given(st.lists(st.sampled_from(TITLES), min_size=1, max_size=100))
def test_a_row_does_not_depend_on_its_batch(model, titles):
    assert model.predict_proba(titles)[-1] == pytest.approx(model.predict_proba(titles[-1:])[0], abs=1e-5)


def test_threads_share_a_fresh_model_with_no_network_while_its_categories_change(trained, monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("a connection was opened"))
    expected = Categorizer.load(trained).predict(TITLES)
    shared, interval = Categorizer.load(trained), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(8) as pool:
            answers = pool.map(lambda title: shared.predict([title])[0], TITLES * 4)
            for _ in range(5):
                shared.add_categories(["A"]).remove_categories(
                    ["A"]
                )  # it sorts first, so it moves every class
    finally:
        sys.setswitchinterval(interval)
    answers = np.array(list(answers))
    assert ((answers == np.tile(expected, 4)) | (answers == "A")).all() and (answers == "A").mean() < 0.1


@given(st.lists(st.sampled_from(TITLES) | st.text(min_size=1), min_size=1, max_size=5))
def test_onnx_gives_the_same_probabilities(model, exported, titles):
    served = OnnxCategorizer(exported)
    found = served.probabilities(list(map(served.plain, titles)))[:, np.argsort(served.serving["categories"])]
    assert found == pytest.approx(model.predict_proba(titles), abs=1e-4)


def test_the_example_needs_no_torch(model, exported):
    program = (
        "import runpy, sys; sys.modules.update(torch=None, transformers=None, pgmwn_fast=None);"
        "sys.argv.pop(0); runpy.run_path(sys.argv[0], run_name='__main__')"
    )
    command, titles = (
        [sys.executable, "-c", program, EXAMPLE, exported, "--min-precision", "0.8"],
        [*TITLES, ""],
    )
    printed = subprocess.run(
        command, input="\n".join(titles) + "\n", text=True, capture_output=True, check=True
    )
    lines, expected = list(map(json.loads, printed.stdout.splitlines())), model.categorize(titles, 0.8)
    for column in ("predicted_category", "needs_review"):
        assert [line[column] for line in lines] == expected[column].tolist()
    assert str(EXAMPLE.parents[1]).encode() not in (exported / "model.onnx").read_bytes()


@pytest.mark.parametrize(
    ("family", "options"), [("roberta", ["--recipe", "paper"]), ("mpnet", ["--method", "ce"])]
)
def test_other_encoders_and_heads_export(family, options, tmp_path):
    encoder = save_tiny_encoder(tmp_path / "encoder", family)
    assert run(train, "--encoder", encoder, "--max-steps", 1, *options, "--out", tmp_path / "model") == 0
    assert run(export, "--model", tmp_path / "model", "--out", tmp_path / "onnx") == 0
    served = OnnxCategorizer(tmp_path / "onnx")
    found = served.probabilities(list(map(served.plain, TITLES)))[:, np.argsort(served.serving["categories"])]
    assert found == pytest.approx(Categorizer.load(tmp_path / "model").predict_proba(TITLES), abs=1e-4)
