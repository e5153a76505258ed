import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pgmwn_fast import train
from pgmwn_fast.data.demo import demo_catalogue
from pgmwn_fast.data.io import outputs
from pgmwn_fast.pipeline import finishing, stages
from pgmwn_fast.training import checkpoints, loop
from pgmwn_fast.training.checkpoints import Checkpoints
from tests.runs import contents, run, write_csv
from tests.tiny import save_tiny_encoder

# 160 training rows make epochs of 3 steps: 4 of SimCSE, 9 of training and, for cRT, 3 more.
# The 40 held-out rows take another 2.
SHORT = ["--batch-size", 64, "--epochs", 3, "--simcse-steps", 4, "--meta-every", 2, "--device", "cpu"]


class Killed(BaseException):
    pass


@pytest.fixture(scope="module")
def small_data(tmp_path_factory):
    demo = demo_catalogue(200)
    rows = [("title", "category"), *zip(demo.titles, demo.labels, strict=True)]
    return write_csv(tmp_path_factory.mktemp("small") / "items.csv", rows)


@pytest.fixture(scope="module")
def options(small_data, encoder):
    return ["--data", small_data, "--encoder", encoder, *SHORT]


@pytest.fixture(scope="module")
def unbroken(options, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    assert run(train, *options, "--out", out) == 0
    return results(out)


def results(folder):
    files = contents(folder)
    metrics = json.loads(files["metrics.json"])
    del metrics["train_seconds"], metrics["settings"]["checkpoint_seconds"]
    return files | {"metrics.json": metrics}


def before_call(monkeypatch, owner, name, count, action):
    """Returns the list of calls."""
    original, calls = getattr(owner, name), []

    def counted(*arguments, **keywords):
        calls.append(arguments)
        if len(calls) == count:
            action()
        return original(*arguments, **keywords)

    monkeypatch.setattr(owner, name, counted)
    return calls


def kill():
    raise Killed


def interrupt(monkeypatch, *arguments, step=6):
    with monkeypatch.context() as patch:
        before_call(patch, loop.StepRunner, "__call__", step, lambda: signal.raise_signal(signal.SIGINT))
        assert run(train, *arguments) == 130


@pytest.mark.parametrize(
    ("method", "steps"),
    [
        (["--amp"], 15),
        (["--method", "crt"], 18),
        (["--method", "dp"], 15),
        (["--recipe", "paper"], 15),
        (["--amp", "--awp", "--dropout-samples", 2, "--label-smoothing", 0.1, "--ema", 0.9], 15),
        (["--swa", "cyclical", "--average-best", 2, 1], 15),
    ],
)
def test_a_run_stopped_again_and_again_ends_with_the_same_bits(method, steps, options, tmp_path, monkeypatch):
    monkeypatch.setattr(stages, "FEW_VALIDATION_ROWS", 1)
    scores = {3: 0.5, 6: 0.9, 9: 0.1}  # so the epoch that is kept has to come from a checkpoint
    monkeypatch.setattr(
        stages,
        "score",
        lambda *_: dict.fromkeys(["micro_accuracy", "macro_f1"], scores[taken[-1][0]._state.step]),
    )
    taken = before_call(monkeypatch, loop.StepRunner, "__call__", 0, None)
    assert run(train, *options, *method, "--out", tmp_path / "whole") == 0
    assert len(taken) == steps

    command = [*options, *method, "--out", tmp_path / "broken", "--resume"]
    for stride in (
        2,
        2,
        2,
        4,
        2,
        *([2, 3] if steps > 15 else [2]),
    ):  # within stages, and as epochs and stages end
        interrupt(monkeypatch, *command, step=stride)
    assert run(train, *command) == 0
    assert len(taken) == 2 * steps, "no step is taken twice"
    assert results(tmp_path / "broken") == results(tmp_path / "whole")
    assert results(tmp_path / "whole")["metrics.json"]["best_epoch"] == 2


@pytest.mark.parametrize(
    ("later_scores", "best_epoch", "epochs"), [([0.4] * 3, 20, 23), ([0.4, 0.6] + [0.4] * 3, 22, 25)]
)
def test_further_epochs_must_beat_the_recipes_own_also_across_a_stop(
    later_scores, best_epoch, epochs, options, tmp_path, monkeypatch
):
    scores = iter(([0.5] * 20 + later_scores) * 2)
    monkeypatch.setattr(stages, "FEW_VALIDATION_ROWS", 1)
    monkeypatch.setattr(
        stages, "score", lambda *_: dict.fromkeys(["micro_accuracy", "macro_f1"], next(scores))
    )
    options = [*options, "--simcse-steps", 0, "--batch-size", 100, "--meta-every", 0, "--epochs", 50]
    assert run(train, *options, "--out", tmp_path / "whole") == 0
    interrupt(monkeypatch, *options, "--out", tmp_path / "broken", step=43)
    assert run(train, *options, "--out", tmp_path / "broken", "--resume") == 0
    whole = results(tmp_path / "whole")
    assert results(tmp_path / "broken") == whole
    assert (whole["metrics.json"]["best_epoch"], len(whole["metrics.json"]["epochs"])) == (best_epoch, epochs)


def test_a_checkpoint_of_format_2_from_beyond_the_recipes_epochs_goes_on(options, tmp_path, monkeypatch):
    """Such a run had all its epochs in one stage."""
    options = [*options, "--simcse-steps", 0, "--batch-size", 100, "--meta-every", 0, "--epochs", 24]
    with monkeypatch.context() as patch:
        patch.setattr(stages.Stages, "_default_steps", lambda *_: sys.maxsize)
        interrupt(patch, *options, "--out", tmp_path, step=43)
    taken = before_call(monkeypatch, loop.StepRunner, "__call__", 0, None)
    assert run(train, *options, "--out", tmp_path, "--resume") == 0
    metrics = results(tmp_path)["metrics.json"]
    assert metrics["train_steps"] == 48 and len(taken) == 5 + metrics["held_out_steps"]


@pytest.mark.parametrize(
    ("owner", "name", "count"),
    [
        (loop.StepRunner, "__call__", 1),
        (loop.StepRunner, "__call__", 9),
        (checkpoints, "flush_to_disk", 7),
        (finishing, "calibrate", 1),
        (outputs.shutil, "copy", 1),
    ],
)
def test_a_crash_at_any_point_can_be_resumed(owner, name, count, options, unbroken, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(Killed):
        before_call(patch, owner, name, count, kill)
        run(train, *options, "--out", tmp_path, "--checkpoint-seconds", 0)
    assert not (tmp_path / "model.json").exists()
    assert run(train, *options, "--out", tmp_path, "--resume") == 0
    assert results(tmp_path) == unbroken


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
@pytest.mark.parametrize("name", ["SIGKILL", "SIGTERM"])
def test_a_killed_process_can_be_resumed(name, options, unbroken, tmp_path, capsys):
    # The child sends the signal from within its 8th step, after waiting for the test to try its folder.
    script = (
        "import itertools, os, signal, sys, torch; from pgmwn_fast import train; from pgmwn_fast.training import loop\n"
        f"torch.set_num_threads({torch.get_num_threads()})\n"
        "steps, seed = itertools.count(1), loop.seed_generator\n"
        "def spy(*arguments):\n"
        f"    if next(steps) == 8: print(flush=True), input(), os.kill(os.getpid(), signal.{name})\n"
        "    seed(*arguments)\n"
        "loop.seed_generator = spy; train.main(sys.argv[1:])"
    )
    command = [*map(str, options), "--out", str(tmp_path)]
    with subprocess.Popen(
        [sys.executable, "-c", script, *command], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as child:
        child.stdout.readline()
        assert run(train, *command, "--resume") == 1
        assert "another run is writing" in capsys.readouterr().err
        child.communicate(b"\n")
    assert child.returncode == -getattr(signal, name)
    assert run(train, *command, "--resume") == 0
    assert name == "SIGKILL" or "Resuming training at step 4 of 9" in capsys.readouterr().err
    assert results(tmp_path) == unbroken


def test_a_full_disk_keeps_the_last_checkpoint(options, unbroken, tmp_path, monkeypatch, capsys):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for owner, name, count in [(loop.StepRunner, "__call__", 7), (finishing, "calibrate", 1)]:
        try:
            with monkeypatch.context() as patch:
                before_call(
                    patch,
                    owner,
                    name,
                    count,
                    lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1])),
                )
                assert run(train, *options, "--out", tmp_path, "--checkpoint-seconds", 0, "--resume") == 1
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert capsys.readouterr().err.splitlines()[-1].startswith("error: cannot write to")
    taken = before_call(monkeypatch, loop.StepRunner, "__call__", 0, None)
    assert run(train, *options, "--out", tmp_path, "--resume") == 0
    assert not taken and results(tmp_path) == unbroken


def test_changes_are_refused_by_name_and_lose_nothing(
    options, small_data, unbroken, tmp_path, monkeypatch, capsys
):
    command = [*options, "--out", tmp_path / "run"]
    interrupt(monkeypatch, *command)
    edited = tmp_path / "edited.csv"
    edited.write_text(small_data.read_text().replace("Mugs", "Cups", 1))
    for change, message in [
        (["--resume", "--batch-size", 8], "--batch-size was 64 and is now 8"),
        (["--resume", "--amp"], "--amp was off and is now on"),
        (["--resume", "--learning-rate", 0.01], "--learning-rate was not given and is now 0.01"),
        (["--resume", "--data", edited], "the rows of --data changed"),
        ([], "unfinished run: add --resume"),
    ]:
        assert run(train, *command, *change) == 1
        assert message in capsys.readouterr().err.splitlines()[-1]
    shutil.copy(small_data, edited)
    assert run(train, *command, "--resume", "--data", edited) == 0
    assert results(tmp_path / "run")["head.safetensors"] == unbroken["head.safetensors"]

    finished = results(tmp_path / "run")
    assert run(train, *command, "--resume") == 0
    assert "already finished" in capsys.readouterr().out
    assert run(train, *command, "--resume", "--seed", 1) == 1
    assert "--seed was 0 and is now 1" in capsys.readouterr().err
    assert results(tmp_path / "run") == finished


def test_a_changed_encoder_and_a_damaged_checkpoint_are_named(options, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)  # and with no --out, the latest run is the one resumed
    command = [*options, "--encoder", save_tiny_encoder(tmp_path / "encoder"), "--resume"]
    interrupt(monkeypatch, *command)
    save_tiny_encoder(tmp_path / "encoder", "distilbert")
    assert run(train, *command) == 1
    assert "--encoder have changed" in capsys.readouterr().err
    os.truncate(tmp_path / "pgmwn-run/pgmwn-checkpoints/simcse.safetensors", 5000)
    assert run(train, *command) == 1
    assert "simcse.safetensors is damaged" in capsys.readouterr().err


def test_short_epochs_are_not_all_saved(tmp_path, monkeypatch):
    clock = iter([0, 1, 10, 11, 12, 31, 71])
    monkeypatch.setattr(checkpoints, "time", type("Clock", (), {"monotonic": clock.__next__}))
    saver = Checkpoints(tmp_path, seconds=60, origin="")
    assert saver.is_due(epoch_ended=True)
    saver.save("stage", {})  # from second 10 to 11
    assert [saver.is_due(epoch_ended) for epoch_ended in (True, True, False)] == [False, True, True]


SCALARS = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.just("tensor")
)
TENSORS = st.sampled_from([torch.float32, torch.int64, torch.bool]).map(
    lambda dtype: torch.eye(3, dtype=dtype)[:, 1]
)


@given(
    st.recursive(
        SCALARS | TENSORS,
        lambda inner: (
            st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.integers() | st.text(), inner)
        ),
        max_leaves=10,
    )
)
def test_a_state_comes_back_as_it_was_saved(tmp_path, state):
    saver = Checkpoints(tmp_path, seconds=60, origin="")
    saver.save("stage", state)
    assert repr(saver.load("stage")) == repr(state)
