"""`Categorizer` gives what the commands give."""

import json
import signal

import numpy as np
import pandas as pd
import pytest

from pgmwn_fast import Categorizer, evaluate, predict
from pgmwn_fast.data.demo import demo_catalogue, demo_pairs
from pgmwn_fast.methods.categorize import CategorizeJob
from tests.runs import run


def assert_the_command_predicts_alike(model, frame, columns, options, tmp_path):
    frame.to_csv(tmp_path / "new.csv", index=False)
    model.save(tmp_path / "model")
    files = "--model", tmp_path / "model", "--data", tmp_path / "new.csv"
    assert run(predict, *files, *options, "--out", tmp_path / "out.jsonl") == 0
    written = pd.read_json(tmp_path / "out.jsonl", lines=True).drop(columns=frame.columns)
    pd.testing.assert_frame_equal(pd.DataFrame(columns), written, check_dtype=False, atol=1e-4)
    return files


def test_pairs_are_trained_ranked_scored_and_reviewed(encoder, tmp_path, capsys):
    demo = demo_pairs(300)
    frame = pd.DataFrame({"search": demo.queries, "title": demo.titles, "brand": "Nor", "label": demo.labels})
    frame["locale"] = ["us", "es"] * 150
    model = Categorizer(encoder, task="relevance", query_column="search", max_steps=3).fit(frame, frame.label)
    columns = model.categorize(frame, gains={"Exact": 1, "Substitute": 0.5, "Irrelevant": 0})
    files = assert_the_command_predicts_alike(model, frame, columns, ["--gains", "1,.5,0,0"], tmp_path)
    capsys.readouterr()
    assert run(evaluate, *files) == 0
    loaded = Categorizer.load(tmp_path / "model")
    assert loaded.evaluate(frame, frame.label).metrics == json.loads(capsys.readouterr().out)
    as_tuples = [(query, title, "Nor") for query, title in zip(demo.queries, demo.titles, strict=True)]
    assert np.array_equal(loaded.predict_proba(as_tuples), model.predict_proba(frame))
    with pytest.raises(ValueError, match="must have a query"):
        model.predict(demo.titles)

    queue = model.review_queue_[:1].assign(reviewed_category="I")
    again = model.fit(frame, frame.label, corrections=queue).review_queue_.iloc[-1]
    assert (again["query"], again.category) == (queue["query"][0], "Irrelevant")


def test_paths_are_backed_off_and_scored_as_by_the_commands(encoder, tmp_path):
    demo = demo_catalogue(900)
    labels = [f"Aisle {len(label) % 2} > {label}" for label in demo.labels]
    labels = [label + str(row % 2) * ("Phone" in label) for row, label in enumerate(labels)]  # a toss-up
    model = Categorizer(encoder, max_steps=3).fit(demo.titles, [None, *labels[1:]])
    assert model.unlabelled_.title.tolist() == demo.titles[:1] and "telling_word" in model.label_groups_
    frame = pd.DataFrame(
        {"title": ["-", "mug tent", "mug cable", *demo.titles[:50]], "category": labels[:53]}
    )
    columns = model.categorize(frame, 0.8, back_off=True, top_k=2)
    assert {"Aisle 0", "Aisle 1"} & set(columns["accepted_category"])
    assert model.categorize([], 0.8, back_off=True, top_k=2).keys() == columns.keys()
    options = "--min-precision", 0.8, "--back-off", "--top-k", 2
    files = assert_the_command_predicts_alike(model, frame, columns, options, tmp_path)
    assert run(evaluate, *files, "--out", tmp_path / "scores.jsonl") == 0
    written = pd.read_json(tmp_path / "scores.jsonl", lines=True)
    pd.testing.assert_frame_equal(
        model.evaluate(frame, frame.category).categories, written, check_dtype=False
    )
    with pytest.raises(ValueError, match="holds a saved model"):
        model.export(tmp_path / "model", overwrite=True)


def test_a_stopped_fit_goes_on_from_its_checkpoints(encoder, tmp_path, monkeypatch):
    demo, steps, prepare = demo_catalogue(200), [], CategorizeJob.prepare
    model = Categorizer(encoder, max_steps=8, device="cpu")
    expected = model.fit(demo.titles, demo.labels).predict_proba(demo.titles)

    def interrupted(job, step, total):
        steps.append(step)
        if len(steps) == 4:
            signal.raise_signal(signal.SIGINT)
        return prepare(job, step, total)

    monkeypatch.setattr(CategorizeJob, "prepare", interrupted)
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(KeyboardInterrupt):
        model.fit(demo.titles, demo.labels, checkpoints=tmp_path)
    with pytest.raises(ValueError, match=r"the rows of data changed.*by deleting"):
        model.fit(demo.titles[1:], demo.labels[1:], checkpoints=tmp_path)
    done = len(steps)
    model.fit(demo.titles, demo.labels, checkpoints=tmp_path)
    assert steps[done] > 0 and model.predict_proba(demo.titles) == pytest.approx(expected, abs=1e-6)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
