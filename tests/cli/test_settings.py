import json
import tomllib

import pytest

from pgmwn_fast import __main__, doctor, train
from pgmwn_fast.ops import backends, dispatch, trials, verify
from tests.runs import run


def settings_of(folder):
    return tomllib.loads((folder / "settings.toml").read_text())


def test_a_runs_own_settings_repeat_it_from_any_folder(encoder, data, tmp_path, monkeypatch):
    monkeypatch.chdir(data.parent)
    options = ["--max-steps", 3, "--learning-rate", 1e-3, "--text-column", "title", "sku", "--no-cuda-graphs"]
    first, second = tmp_path / "first", tmp_path / "second"
    assert (
        run(train, "--data", data.name, "--encoder", encoder, "--out", first, "--device", "cpu", *options)
        == 0
    )
    monkeypatch.chdir(tmp_path)
    assert run(train, "--settings", first / "settings.toml", "--out", second) == 0
    for name in ("settings.toml", "head.safetensors", "label_audit.csv"):
        assert (first / name).read_bytes() == (second / name).read_bytes()


def test_the_command_line_wins_over_the_file(encoder, data, tmp_path):
    path = tmp_path / "mine.toml"
    lines = [f"data = '{data}'", "max_steps = 2", "seed = 7", "Batch-Size = '8'", "text-column = 'sku'"]
    path.write_text("\r\n".join(lines), encoding="utf-8-sig")
    options = ["--seed", 0, "--text-column", "title", "--encoder", encoder, "--out", tmp_path / "run"]
    assert run(train, "--settings", path, *options) == 0
    used = {"max-steps": 2, "seed": 0, "batch-size": 8, "text-column": ["title"]}
    assert used.items() <= settings_of(tmp_path / "run").items()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epoch = 3", "Did you mean 'epochs'?"),
        ("epochs = 2.5", "epochs cannot be 2.5"),
        ("epochs = 0", "--epochs must be at least 1"),
        ("amp = 'no'", "true or false"),
        ("recipe = 'best'", "one of default, paper"),
        ("overwrite = true", "on the command line"),
        ("epochs: 3", "not TOML"),
    ],
)
def test_a_wrong_file_is_refused_by_its_cause(text, message, tmp_path, capsys):
    (tmp_path / "mine.toml").write_text(text)
    assert run(train, "--settings", tmp_path / "mine.toml", "--out", tmp_path / "run") == 1
    assert message in capsys.readouterr().err


def test_tensorboard_gets_each_epochs_loss_and_scores(encoder, data, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    options = ["--epochs", 2, "--batch-size", 256, "--tensorboard", tmp_path / "logs"]
    assert run(train, "--data", data, "--encoder", encoder, "--out", tmp_path, *options) == 0
    epochs = json.loads((tmp_path / "metrics.json").read_text())["epochs"]
    log = events.EventAccumulator(str(tmp_path / "logs" / "training")).Reload()
    assert [point.step for point in log.Scalars("loss")] == [epoch["step"] for epoch in epochs]
    scores = [epoch["valid"]["macro_f1"] for epoch in epochs]
    assert [point.value for point in log.Scalars("valid/macro_f1")] == pytest.approx(scores)


def test_doctor_names_versions_and_back_ends(capsys):
    assert __main__.main(["doctor"]) == 0
    output = capsys.readouterr().out
    assert "\ntorch 2." in output
    assert all(f"{op}: {backend}," in output for op, backend in backends("cpu").items())


def test_doctor_fails_on_a_wrong_kernel(monkeypatch, capsys):
    if "cpp" not in backends("cpu").values():
        pytest.skip("the C++ extension was not built")
    switched_off, loss = set(), trials.weighted_ldam_loss
    for module in (dispatch, verify):
        monkeypatch.setattr(module, "switched_off", switched_off)
    monkeypatch.setattr(
        trials,
        "weighted_ldam_loss",
        lambda *args, **options: loss(*args, **options) * (1 + (options["impl"] == "cpp")),
    )
    assert run(doctor) == 1
    assert "weighted_ldam_loss: cpp, FAILED" in capsys.readouterr().out
