import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from sklearn import metrics as sklearn_metrics

from pgmwn_fast import evaluate, train
from pgmwn_fast.ops import backends
from pgmwn_fast.ops._encoder import products
from pgmwn_fast.ops._encoder.int8 import has_int8
from pgmwn_fast.pipeline import stages
from tests.runs import contents, metrics_of, read_csv, run, write_csv
from tests.tiny import save_tiny_encoder

METRICS = {"micro_accuracy", "macro_accuracy", "weighted_f1", "macro_f1"}


def test_metrics_file(trained):
    metrics = metrics_of(trained)
    assert set(metrics["test"]) == set(metrics["valid"]) == METRICS
    assert metrics["test"]["micro_accuracy"] > 0.65
    assert metrics["rows"] == {"read": 1204, "used": 1202, "skipped": 2}
    assert metrics["categories"] == 25
    assert metrics["train_steps"] > 0 and metrics["train_seconds"] > 0
    assert metrics["backends"] == backends(metrics["device"])


def test_audit_lists_every_used_row_with_the_wrong_labels_first(trained, data):
    audit, source = read_csv(trained / "label_audit.csv"), read_csv(data)
    assert list(audit[0]) == [
        "row",
        "sku",
        "title",
        "category",
        "weight",
        "suspicion",
        "suggested_category",
        "reviewed_category",
    ]
    assert sorted(int(line["row"]) for line in audit) == [1, *range(4, 1205)]
    assert all(source[int(line["row"]) - 1]["sku"] == line["sku"] for line in audit)
    assert next(line["title"] for line in audit if line["sku"] == "007") == "'=1+1 mug"
    suspicions = [float(line["suspicion"]) for line in audit]
    assert suspicions == sorted(suspicions, reverse=True)
    shirts = [line for line in audit if "t-shirt" in line["title"] or " tee" in line["title"]]
    is_wrong = [line["category"] != "T-Shirts" for line in shirts]
    assert sklearn_metrics.roc_auc_score(is_wrong, [float(line["suspicion"]) for line in shirts]) > 0.95
    assert np.mean([line["suggested_category"] == "T-Shirts" for line in shirts]) > 0.9


def test_saved_encoder_opens_in_transformers_and_nothing_is_pickled(trained):
    _, report = transformers.AutoModel.from_pretrained(trained / "encoder", output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    assert {path.suffix for path in trained.rglob("*") if path.is_file()} == {
        ".json",
        ".safetensors",
        ".csv",
        ".html",
        ".toml",
    }


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("bert", ["--amp", "--simcse-steps", 3, "--method", "pgmwn-ce"]),
        ("distilbert", ["--recipe", "paper", "--amp"]),
        ("mpnet", ["--meta-every", 1]),
        ("modernbert", ["--amp"]),
        ("deberta-v2", ["--recipe", "paper"]),
        ("t5", []),
    ],
)
def test_the_saved_model_scores_as_the_run_reported(family, options, data, tmp_path, capsys, each_device):
    encoder, out = save_tiny_encoder(tmp_path / "encoder", family), tmp_path / "run"
    files = ["--data", data, "--valid", data, "--test", data, "--meta-data", data]
    common = ["--device", each_device.type]
    assert run(train, *files, "--encoder", encoder, "--out", out, "--max-steps", 6, *options, *common) == 0
    assert metrics_of(out)["train_steps"] == 6
    capsys.readouterr()
    assert run(evaluate, "--model", out, "--data", data, *common, *{"--amp"} & set(options)) == 0
    assert json.loads(capsys.readouterr().out) == pytest.approx(metrics_of(out)["test"], abs=0.01)


@pytest.mark.skipif(not has_int8(torch.ones(1)), reason="needs the int8 kernel")
@pytest.mark.parametrize(("options", "uses_int8"), [("--amp", True), ("--amp --no-int8", False), ("", False)])
def test_only_amp_trains_in_int8(options, uses_int8, data, encoder, tmp_path, monkeypatch):
    calls, multiply = [], products.int8_product
    monkeypatch.setattr(
        products, "int8_product", lambda *a, **named: calls.append(1) or multiply(*a, **named)
    )
    common = "--data", data, "--encoder", encoder, "--max-steps", 2, "--device", "cpu", "--out", tmp_path
    assert run(train, *common, *options.split()) == 0
    assert bool(calls) == metrics_of(tmp_path)["int8"] == uses_int8


def test_training_stops_early_and_saves_the_best_epoch(encoder, data, tmp_path, monkeypatch):
    scores, heads = iter([0.2, 0.9, 0.3, 0.3, 0.3]), []

    def scripted_score(model, examples, ranks):
        heads.append(model.classifier.head.offsets.detach().clone())
        return dict.fromkeys(METRICS, next(scores))

    monkeypatch.setattr(stages, "score", scripted_score)
    assert (
        run(
            train,
            "--data",
            data,
            "--encoder",
            encoder,
            "--out",
            tmp_path,
            "--valid",
            data,
            "--epochs",
            20,
            "--batch-size",
            256,
        )
        == 0
    )
    metrics = metrics_of(tmp_path)
    assert (metrics["best_epoch"], len(metrics["epochs"])) == (2, 5)
    saved = safetensors.torch.load_file(tmp_path / "head.safetensors")["offsets"]
    assert saved.equal(heads[1]) and not saved.equal(heads[4])


def test_no_data_trains_on_the_synthetic_catalogue_into_a_new_folder(encoder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        assert run(train, "--encoder", encoder, "--max-steps", 2, "--device", "cpu") == 0
    assert "synthetic" in capsys.readouterr().err
    first, second = (tmp_path / name / "label_audit.csv" for name in ("pgmwn-run", "pgmwn-run-2"))
    assert first.read_bytes() == second.read_bytes()


def test_two_rows_are_enough(encoder, tmp_path):
    data = write_csv(tmp_path / "two.csv", [("title", "category"), ("mug", "Mugs"), ("tee", "Shirts")])
    assert run(train, "--data", data, "--encoder", encoder, "--out", tmp_path / "run") == 0
    assert metrics_of(tmp_path / "run")["valid"] is None
    assert len(read_csv(tmp_path / "run" / "label_audit.csv")) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--data", "absent.csv"], "absent.csv: No such file"),
        (["--label-column", "kind"], "no column 'kind'"),
        (["--text-column", "category"], "both the text and the label"),
        (["--encoder", "./no/such/folder"], "cannot load the encoder"),
        (["--learning-rate", 1e30], "not finite"),
        (["--batch-size", 0], "--batch-size must be at least 2"),
    ],
)
def test_a_failed_run_says_why_in_one_line_and_leaves_nothing(
    options, message, encoder, data, tmp_path, capsys
):
    assert run(train, "--data", data, "--encoder", encoder, "--out", tmp_path / "run", *options) == 1
    last_line = capsys.readouterr().err.splitlines()[-1]
    assert last_line.startswith("error: ") and message in last_line
    assert not list(tmp_path.iterdir())


def test_an_existing_run_is_replaced_only_on_request_and_only_by_a_whole_one(
    trained, encoder, data, tmp_path, capsys
):
    shutil.copytree(trained, tmp_path, dirs_exist_ok=True)
    for name in ("notes.txt", "encoder/notes.txt", "encoder/added_tokens.json"):
        (tmp_path / name).write_text("old")
    before = contents(tmp_path)
    options = ["--data", data, "--encoder", encoder, "--out", tmp_path, "--max-steps", 4]
    assert run(train, *options) == 1
    assert "--overwrite" in capsys.readouterr().err
    assert run(train, *options, "--overwrite", "--learning-rate", 1e30) == 1
    assert contents(tmp_path) == before
    assert run(train, *options, "--overwrite") == 0
    assert metrics_of(tmp_path)["train_steps"] == 4
    assert set(contents(tmp_path)) == set(before) - {"encoder/added_tokens.json"}  # the old tokenizer's
    assert (tmp_path / "notes.txt").read_text() == (tmp_path / "encoder/notes.txt").read_text() == "old"


@pytest.mark.parametrize(
    "command",
    [["pgmwn_fast.train"], ["pgmwn_fast", "predict"], ["pgmwn_fast.evaluate"], ["pgmwn_fast.compare"]],
)
def test_help_does_not_load_torch(command):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", *command, "--help"], capture_output=True, text=True
    )
    assert result.returncode == 0 and "--data" in result.stdout
    assert "torch" not in result.stderr
