"""Models and stopped runs that earlier releases wrote must open, and give what they gave then."""

import shutil
from pathlib import Path

import pytest

from pgmwn_fast import predict, train
from pgmwn_fast.models import loading
from pgmwn_fast.models.encoder import GeneralEncoder
from tests.pipeline.test_resume import interrupt
from tests.runs import SAVED, read_csv, run
from tests.tiny import save_tiny_encoder


@pytest.mark.parametrize(("name", "options"), [("format_1", []), ("format_2", ["--min-precision", 0.7])])
def test_a_model_predicts_as_when_it_was_saved(name, options, tmp_path):
    saved, out = SAVED / name / "predictions.csv", tmp_path / "out.csv"
    assert (
        run(predict, "--model", SAVED / name / "model", "--data", saved, "--top-k", 2, *options, "--out", out)
        == 0
    )
    assert len(read_csv(out)) == 5
    for found, expected in zip(read_csv(out), read_csv(saved), strict=True):
        for column, cell in expected.items():
            if column.startswith("confidence"):
                assert float(found[column]) == pytest.approx(float(cell), abs=2e-4)
            else:
                assert found[column] == cell


@pytest.mark.parametrize(
    ("name", "kind", "start", "progress"),
    [
        ("format_1", "", ["--encoder", "model/encoder"], "at step 5 of 9"),
        ("format_2", "", ["--encoder", "model/encoder"], "at step 11 of 21"),
        ("format_2", "_warm", ["--init-from", "model", "--corrections", "reviewed.csv"], "at step 11 of 21"),
    ],
)
def test_a_stopped_run_goes_on_as_it_would_have(name, kind, start, progress, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(SAVED / name, tmp_path / "copy"))
    options = ["--data", "items.csv", *start, "--batch-size", 16, "--epochs", 3, "--device", "cpu"]
    assert run(train, *options, "--out", f"stopped{kind}", "--resume") == 0
    assert progress in capsys.readouterr().err
    found, expected = (
        {line["row"]: float(line["suspicion"]) for line in read_csv(Path(path))}
        for path in (f"stopped{kind}/label_audit.csv", f"resumed{kind}_audit.csv")
    )
    assert found == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("family", ["mpnet", "modernbert"])
def test_a_run_that_began_with_its_encoder_padded_goes_on_so(family, data, tmp_path, monkeypatch, capsys):
    """Formats 1 and 2 ran these encoders on the general path, whose state has other names and another order."""
    out, encoder = tmp_path / "model", save_tiny_encoder(tmp_path / "encoder", family)
    options = "--data", data, "--encoder", encoder, "--max-steps", 8, "--device", "cpu", "--out", out
    with monkeypatch.context() as patch:
        patch.setattr(loading, "wrap_encoder", GeneralEncoder)
        interrupt(monkeypatch, *options)
    assert run(train, *options, "--resume") == 0
    assert "at step 6 of 8" in capsys.readouterr().err
    assert run(train, "--data", data, "--init-from", out, "--max-steps", 1, "--out", tmp_path / "next") == 0
