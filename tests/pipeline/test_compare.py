import numpy as np
import pytest

from pgmwn_fast import compare
from pgmwn_fast.data.demo import demo_catalogue
from pgmwn_fast.data.splitting import Inputs
from pgmwn_fast.pipeline import comparing
from tests.runs import run, write_csv


@pytest.fixture
def options(encoder, tmp_path):
    demo = demo_catalogue(300)
    data = write_csv(
        tmp_path / "items.csv", [("title", "category"), *zip(demo.titles, demo.labels, strict=True)]
    )
    return ["--data", data, "--encoder", encoder, "--out", tmp_path / "runs", "--max-steps", 3]


def test_table_has_the_svm_and_each_method_with_its_spread(options, capsys):
    assert run(compare, *options, "--methods", "crt", "superloss", "pgmwn-ce:no-priors", "--seeds", 2) == 0
    _, _, *rows = (
        [cell.strip() for cell in line.split("|")[1:-1]] for line in capsys.readouterr().out.splitlines()
    )
    assert [row[0] for row in rows] == ["tf-idf svm", "crt", "superloss", "pgmwn-ce:no-priors"]
    assert all("+-" in cell for row in rows for cell in row[1:5])
    assert float(rows[0][1].split()[0]) > 50


def test_finished_runs_are_reused_unless_data_or_settings_changed(options, monkeypatch):
    seeds, fit = [], comparing.fit

    def interrupted_once(config, inputs):
        seeds.append(config.seed)
        if len(seeds) == 2:
            raise KeyboardInterrupt
        return fit(config, inputs)

    monkeypatch.setattr(comparing, "fit", interrupted_once)
    assert [run(compare, *options, "--methods", "ce", "--seeds", 2) for _ in range(3)] == [130, 0, 0]
    assert seeds == [0, 1, 1]
    assert run(compare, *options, "--methods", "ce", "--batch-size", 8) == 0
    options[1].write_text(options[1].read_text() + "tea cup,Mugs\n")
    assert run(compare, *options, "--methods", "ce") == 0
    assert seeds == [0, 1, 1, 0, 0]


def test_trusted_rows_are_never_held_out():
    data = demo_catalogue()
    trusted = data.select(np.arange(300))
    _, valid, test = Inputs(data, trusted=trusted).split(seed=0)
    assert len(valid) == pytest.approx(0.1 * (len(data) - len(trusted)), rel=0.2)
    assert not set(trusted.titles) & {*valid.titles, *test.titles}
