import json
import shutil

import numpy as np
import pytest

from pgmwn_fast import evaluate, predict
from tests.commands.conftest import read_csv, run, write_csv


def test_every_row_and_column_is_kept_in_order(trained, data, tmp_path):
    assert run(predict, "--model", trained, "--data", data, "--out", tmp_path / "out.csv", "--top-k", 2) == 0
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
