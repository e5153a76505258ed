import json
import random

import pytest

from pgmwn_fast import Categorizer, train
from pgmwn_fast.config import TrainConfig
from pgmwn_fast.data.catalogue import catalogue_of
from pgmwn_fast.data.demo import demo_catalogue
from pgmwn_fast.data.splitting import Inputs
from pgmwn_fast.pipeline.fitting import fit
from tests.runs import SAVED, contents, metrics_of, read_csv, run, write_csv


def test_categories_match_by_name_and_few_steps_keep_the_score_and_the_audit(trained, data, tmp_path):
    rows = [
        (row["title"], row["category"].upper()) for row in read_csv(data) if row["category"] != "Backpacks"
    ]
    added = [
        (f"{brand} bivvy bivvy", "AA Bivvies") for brand in ("Norvik", "Velora", "Kastex", "Triion", "Lumaro")
    ]
    grown, before = (
        write_csv(tmp_path / "grown.csv", [("title", "category"), *added, *rows]),
        contents(trained),
    )
    (tmp_path / "settings.toml").write_text(
        (trained / "settings.toml").read_text().replace("epochs = 5\n", "")
    )
    options = ["--settings", tmp_path / "settings.toml", "--data", grown, "--init-from", trained]
    assert run(train, *options, "--out", tmp_path / "warm") == 0
    assert contents(trained) == before

    cold, warm = metrics_of(trained), metrics_of(tmp_path / "warm")
    assert warm["train_steps"] <= cold["train_steps"] / 3
    assert warm["test"]["micro_accuracy"] > cold["test"]["micro_accuracy"] - 0.05
    model = Categorizer.load(tmp_path / "warm")
    assert (
        model.predict(["Ondely bivvy bivvy"]).tolist() == ["AA Bivvies"] and "BACKPACKS" not in model.classes_
    )
    suspects = [
        {
            line["title"]
            for line in read_csv(folder / "label_audit.csv")[:100]
            if line["category"] != "Backpacks"
        }
        for folder in (trained, tmp_path / "warm")
    ]
    assert len(suspects[0] & suspects[1]) > 0.7 * len(suspects[0])


def test_a_row_that_was_ever_trained_on_is_never_held_out(encoder, tmp_path):
    """Whatever the order, the seed, or a month in which the row was missing."""
    demo, trained_on, start = demo_catalogue(330), set(), None
    rows = list(zip(demo.titles, demo.labels, strict=True))
    for month, chosen in enumerate([rows[:200], rows[100:260], rows]):
        data = catalogue_of(*zip(*random.Random(month).sample(chosen, len(chosen)), strict=True))
        found = fit(TrainConfig(encoder=str(encoder), init_from=start, seed=month, max_steps=1), Inputs(data))
        training = {data.titles[row] for row in found.splits.training_rows}
        assert trained_on & set(data.titles) <= training
        assert 0.05 < 1 - len(training) / len(set(data.titles)) < 0.3
        trained_on |= training
        start = tmp_path / str(month)
        found.predictor.model.save(start)


def test_a_model_of_format_1_is_a_start(tmp_path, capsys):
    saved = SAVED / "format_1"
    assert run(train, "--data", saved / "items.csv", "--init-from", saved / "model", "--out", tmp_path) == 0
    assert "4 categories are kept" in capsys.readouterr().err
    assert json.loads((tmp_path / "model.json").read_text())["has_record"]


@pytest.mark.parametrize("options", [["--recipe", "paper"], ["--method", "crt"], ["--task", "relevance"]])
def test_other_heads_go_on_from_their_own_kind_only(options, encoder, trained, tmp_path, capsys):
    options = [*options, "--max-steps", 2, "--simcse-steps", 0]
    assert run(train, *options, "--encoder", encoder, "--out", tmp_path / "first") == 0
    assert run(train, *options, "--init-from", tmp_path / "first", "--out", tmp_path / "second") == 0
    assert run(train, *options, "--init-from", trained, "--out", tmp_path / "third") == 1
    assert "--init-from" in capsys.readouterr().err.splitlines()[-1]


def test_scoring_on_rows_that_the_start_was_trained_on_brings_a_warning(trained, caplog):
    demo = demo_catalogue().select(range(100))
    model = Categorizer(init_from=trained, max_steps=1).fit(
        demo.titles, demo.labels, valid=(demo.titles, demo.labels)
    )
    assert "scores too well" in caplog.text and {name.lower() for name in model.classes_} == set(
        map(str.lower, demo.labels)
    )
