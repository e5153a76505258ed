import shutil

import pytest

from pgmwn_fast import Categorizer, evaluate, predict, train
from pgmwn_fast.data.io.outputs import move_into
from pgmwn_fast.data.io.ownership import MOVING, RUN_FILES, refuse_losses
from pgmwn_fast.errors import UserError
from pgmwn_fast.pipeline import fitting
from tests.runs import contents, read_csv, run, write_csv


@pytest.fixture
def model(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "model")


@pytest.fixture
def no_training(monkeypatch):
    monkeypatch.setattr(fitting, "train", lambda *_: pytest.fail("it should have refused before"))


def type_review(path, category="Mugs"):
    first, *others = read_csv(path)
    first["reviewed_category"] = category
    write_csv(path, [list(first), *(line.values() for line in (first, *others))])


def test_every_result_of_a_run_is_checked_before_training(trained):
    assert set(contents(trained)) <= set(RUN_FILES)


@pytest.mark.parametrize("command", [predict, evaluate])
@pytest.mark.parametrize("out", ["new.csv", "checked.csv", "model/model.json", "link/encoder/config.json"])
def test_a_file_that_is_read_is_never_replaced(command, out, model, data, tmp_path, capsys):
    new, checked = (shutil.copy(data, tmp_path / name) for name in ("new.csv", "checked.csv"))
    (tmp_path / "link").symlink_to(model)
    before = contents(tmp_path)
    options = ["--model", model, "--data", new, "--valid", checked, "--min-precision", 0.9]
    assert run(command, *options, "--out", tmp_path / out, "--overwrite") == 1
    assert "never replaced" in capsys.readouterr().err and contents(tmp_path) == before


@pytest.mark.parametrize(("flag", "name"), [("--valid", "label_audit.csv"), ("--encoder", "encoder")])
def test_an_input_in_the_folder_is_never_replaced(flag, name, model, data, no_training, capsys):
    assert run(train, "--data", data, flag, model / name, "--out", model, "--overwrite") == 1
    assert "never replaced" in capsys.readouterr().err


@pytest.mark.parametrize(
    "name", ["report.html", "model.json", "unlabelled.csv", "encoder/config.json", "encoder"]
)
def test_a_strangers_file_with_a_results_name_stops_the_run(name, data, tmp_path, no_training, capsys):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    assert run(train, "--data", data, "--out", tmp_path, "--overwrite") == 1
    assert f"{name} is not as a run left it" in capsys.readouterr().err
    assert contents(tmp_path) == {name: b"mine"}


@pytest.mark.parametrize("name", ["label_audit.csv", "unlabelled.csv"])
def test_typed_reviews_stop_the_run(name, model, data, no_training, capsys):
    type_review(model / name)
    before = contents(model)
    assert run(train, "--data", data, "--out", model, "--overwrite") == 1
    assert "1 typed reviews" in capsys.readouterr().err and contents(model) == before


def test_reviews_that_the_run_takes_over_may_be_replaced(model, data, encoder, tmp_path):
    type_review(model / "label_audit.csv")
    copy = shutil.copy(model / "label_audit.csv", tmp_path / "reviewed.csv")
    options = ["--data", data, "--encoder", encoder, "--max-steps", 2, "--corrections", copy]
    assert run(train, *options, "--out", model, "--overwrite") == 0
    assert sum(line["reviewed_category"] == "Mugs" for line in read_csv(model / "label_audit.csv")) == 1
    refuse_losses(model, RUN_FILES)  # the run filled that one in itself


def test_reviews_typed_during_a_run_are_kept(model, trained, tmp_path):
    type_review(model / "label_audit.csv")
    before = contents(model)
    with pytest.raises(UserError, match="typed reviews"):
        move_into(model, shutil.copytree(trained, tmp_path / "staging"))
    assert contents(model) == before


def test_a_move_that_was_stopped_half_way_can_be_repeated(model, trained, tmp_path):
    (model / "model.json").rename(model / MOVING)
    move_into(model, shutil.copytree(trained, tmp_path / "staging"))
    assert contents(model) == contents(trained)


def test_the_estimator_keeps_other_files_too(model):
    (model / "encoder/notes.txt").write_text("mine")
    Categorizer.load(model).save(model, overwrite=True)
    assert (model / "encoder/notes.txt").read_text() == "mine"
