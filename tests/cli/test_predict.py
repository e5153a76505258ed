import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

from pgmwn_fast import evaluate, predict, train
from pgmwn_fast.data.io import writing
from pgmwn_fast.data.io.cells import cell_text
from pgmwn_fast.data.io.table import open_table
from tests.runs import read_csv, run, write_csv


def test_every_row_and_column_is_kept_in_order(trained, data, tmp_path):
    assert (
        run(
            predict,
            "--model",
            trained,
            "--data",
            data,
            "--out",
            tmp_path / "out.csv",
            "--top-k",
            2,
            "--exact",
        )
        == 0
    )
    rows, source = read_csv(tmp_path / "out.csv"), read_csv(data)
    assert list(rows[0])[3:] == ["predicted_category", "confidence", "predicted_category_2", "confidence_2"]
    assert [{name: row[name] for name in source[0]} for row in rows] == source
    assert rows[1]["predicted_category"] == rows[1]["confidence"] == ""
    assert all(1 >= float(row["confidence"]) >= float(row["confidence_2"]) for row in rows[4:])
    assert np.mean([row["predicted_category"] == row["category"] for row in rows[4:]]) > 0.7


def test_predictions_can_be_predicted_again(trained, tmp_path):
    data = write_csv(tmp_path / "in.csv", [("Title", "confidence"), ("tea cup", "high")])
    assert run(predict, "--model", trained, "--data", data, "--out", tmp_path / "out.csv") == 0
    assert read_csv(tmp_path / "out.csv")[0]["input_confidence"] == "high"


def test_a_spreadsheet_runs_no_cell_and_shows_accents(trained, tmp_path, capsys):
    data = write_csv(tmp_path / "in.csv", [("name", "change"), ("=1+1 mug", "-1.5"), ("thé cup", "@SUM(A1)")])
    assert run(predict, "--model", trained, "--data", data, "--out", tmp_path / "out.csv") == 0
    assert "2 cells" in capsys.readouterr().err
    lines = (tmp_path / "out.csv").read_text(encoding="utf-8").splitlines()
    assert [line.split(",")[:2] for line in lines] == [
        ["\ufeffname", "change"],
        ["'=1+1 mug", "-1.5"],
        ["thé cup", "'@SUM(A1)"],
    ]


@pytest.mark.parametrize("name", ["out.xlsx", "out.jsonl.gz", "out.json", "out.parquet"])
def test_other_formats_keep_every_cell_across_chunks(name, trained, tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "_CHUNK_ROWS", 2)
    records = [
        {"title": "=1+1 mug", "id": "007"},
        {"id": "NA"},
        {},
        {"id": "3"},
        {"title": "tee", "late": [1]},
    ]
    (tmp_path / "in.json").write_text(json.dumps(records))
    assert run(predict, "--model", trained, "--data", tmp_path / "in.json", "--out", tmp_path / name) == 0
    table = open_table(tmp_path / name)
    rows = [list(map(cell_text, record)) for record in table.records()]
    assert table.header == ["title", "id", "late", "predicted_category", "confidence"]
    assert [row[:3] for row in rows] == [
        [cell_text(record.get(key)) for key in table.header[:3]] for record in records
    ]
    assert [bool(row[3]) for row in rows] == [True, False, False, False, True]


def test_a_model_remembers_how_its_data_was_read(encoder, tmp_path, capsys):
    rows = [
        ("Nor", "mug", "Home > Mugs > Tall"),
        ("Vel", "tee", "Wear > Tops > Tees"),
        ("Kas", "pen", "Misc"),
    ]
    data = write_csv(tmp_path / "in.csv", [("brand", "what", "shelf"), *rows])
    options = ["--text-column", "brand", "what", "--label-column", "shelf", "--category-depth", 2]
    options += ["--ignore-label", "misc", "--group-column", "brand", "--max-steps", 2]
    assert run(train, "--data", data, "--encoder", encoder, "--out", tmp_path / "run", *options) == 0
    assert run(predict, "--model", tmp_path / "run", "--data", data, "--out", tmp_path / "out.csv") == 0
    assert {row["predicted_category"] for row in read_csv(tmp_path / "out.csv")} <= {
        "Home > Mugs",
        "Wear > Tops",
    }
    capsys.readouterr()
    assert run(evaluate, "--model", tmp_path / "run", "--data", data) == 0
    messages = capsys.readouterr().err
    assert "unseen" not in messages and "1 with a placeholder or an ignored label" in messages


def test_an_existing_file_survives_a_refusal_and_a_failure(trained, tmp_path, capsys):
    out, broken = tmp_path / "out.csv", tmp_path / "broken.csv"
    out.write_text("old")
    broken.write_text("title,price\nmug,1\nmug,red,2\n")
    assert run(predict, "--model", trained, "--data", broken, "--out", out) == 1
    assert "--overwrite" in capsys.readouterr().err
    assert run(predict, "--model", trained, "--data", broken, "--out", out, "--overwrite") == 1
    assert out.read_text() == "old" and set(tmp_path.iterdir()) == {out, broken}


def test_a_label_unseen_in_training_counts_as_an_error(trained, tmp_path, capsys):
    rows = [("title", "category"), ("Norvik slim phone case, red", "phone cases"), ("sofa", "Sofas")]
    assert run(evaluate, "--model", trained, "--data", write_csv(tmp_path / "new.csv", rows)) == 0
    printed = capsys.readouterr()
    assert json.loads(printed.out)["micro_accuracy"] == 0.5
    assert "'Sofas'" in printed.err


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("model.json", None, "not a model"),
        ("model.json", '{"format_version": 99}', "upgrade"),
        ("model.json", "{", "damaged"),
        ("head.safetensors", "cut", "damaged"),
        ("encoder/model.safetensors", "cut", "cannot load the encoder"),
    ],
)
def test_a_damaged_or_newer_model_is_named(name, content, message, trained, data, tmp_path, capsys):
    model = shutil.copytree(trained, tmp_path / "model")
    (model / name).unlink() if content is None else (model / name).write_text(content)
    assert run(evaluate, "--model", model, "--data", data) == 1
    assert message in capsys.readouterr().err


def test_the_process_prints_nothing_after_its_own_messages(trained, data, tmp_path):
    options = ["--model", trained, "--data", data, "--out", tmp_path / "out.csv"]
    command = [sys.executable, "-m", "pgmwn_fast.predict", *options]
    printed = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)
    assert printed.splitlines()[-1].endswith("out.csv") and "leaked" not in printed
