import runpy

import pytest

from tests.runs import ROOT


@pytest.mark.parametrize("name", ["noisy_images", "reweighted_trainer", "reweighted_accelerate"])
def test_an_example_beats_plain_training(name, monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "examples")
    runpy.run_path(str(ROOT / f"examples/{name}.py"), run_name="__main__")  # it asserts so itself
    assert "reweighted" in capsys.readouterr().out
