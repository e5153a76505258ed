import json
import signal
import time

import pytest

from pgmwn_fast import train
from tests.processes import torchrun, unsupervised_ranks
from tests.runs import read_csv, run


@pytest.fixture(scope="module")
def options(data, encoder):
    return ["--data", data, "--encoder", encoder, "--learning-rate", 3e-3, "--epochs", 5, "--device", "cpu"]


def assert_same_results(found, expected):
    metrics = [json.loads((folder / "metrics.json").read_text()) for folder in (found, expected)]
    assert metrics[0]["train_steps"] == metrics[1]["train_steps"]
    for ours, theirs in zip(*(side["epochs"] for side in metrics), strict=True):
        assert ours["loss"] == pytest.approx(theirs["loss"], rel=0.01)
        assert ours["valid"]["micro_accuracy"] == pytest.approx(theirs["valid"]["micro_accuracy"], abs=0.02)
    ours, theirs = (
        {line["row"]: float(line["suspicion"]) for line in read_csv(folder / "label_audit.csv")}
        for folder in (found, expected)
    )
    assert ours == pytest.approx(theirs, abs=0.05)


def test_two_ranks_give_the_results_of_one_and_one_speaks(options, trained, tmp_path):
    done = torchrun(2, "pgmwn_fast.train", *options, "--out", tmp_path)
    assert done.stdout.count("report.html") == done.stderr.count("Training on") == 1
    assert {path.name for path in tmp_path.iterdir()} == {path.name for path in trained.iterdir()}
    assert_same_results(tmp_path, trained)


def test_after_a_rank_dies_hangs_or_is_stopped_the_run_resumes_with_any_number(options, trained, tmp_path):
    """The second rank has a folder of its own, as on another machine, and never makes it."""
    options = [*options, "--resume", "--checkpoint-seconds", 0, "--out"]
    out, checkpoint = tmp_path / "first", tmp_path / "first/pgmwn-checkpoints/training.safetensors"
    for number, timeout, message in [
        (signal.SIGKILL, 300, "another process has stopped"),
        (signal.SIGSTOP, 10, "--rank-timeout"),
        (signal.SIGTERM, 300, "Saved at step"),
    ]:
        saved_at = checkpoint.exists() and checkpoint.stat().st_mtime_ns
        arguments = ([*options, folder, "--rank-timeout", timeout] for folder in (out, tmp_path / "second"))
        with unsupervised_ranks("pgmwn_fast.train", *arguments) as (first, second):
            while not checkpoint.exists() or checkpoint.stat().st_mtime_ns == saved_at:
                assert first.poll() is None, first.stderr.read()
                time.sleep(0.01)
            second.send_signal(number)
            _, errors = first.communicate(timeout=120)
            assert first.returncode in (1, 130) and message in errors and "Traceback" not in errors
    assert run(train, *options, out, "--micro-batch-size", 20) == 0
    assert_same_results(out, trained)
    assert not (tmp_path / "second").exists()


def test_ranks_with_different_options_refuse_to_start(options, tmp_path):
    with unsupervised_ranks(
        "pgmwn_fast.train", *([*options, "--out", tmp_path, "--seed", seed] for seed in (0, 1))
    ) as ranks:
        for process in ranks:
            assert (
                "different options or rows" in process.communicate(timeout=120)[1] and process.returncode == 1
            )
