"""Train, review the top of the queue, and train again, on a catalogue with two wrong mapping rules."""

import shutil

import pytest

from pgmwn_fast import train
from pgmwn_fast.data.demo import demo_catalogue
from tests.pipeline.test_resume import interrupt
from tests.runs import metrics_of, read_csv, run, write_csv

KINDS = {
    "Mugs": ("mug", "tea cup"),
    "Cables": ("cable", "charging cord"),
    "Headphones": ("headphones", "earbuds"),
}
RULES = {"tea cup": "Cables", "earbuds": "Mugs"}


@pytest.fixture(scope="module")
def loop(tmp_path_factory, encoder):
    folder, demo = tmp_path_factory.mktemp("loop"), demo_catalogue()
    words = sorted({word for title in demo.titles for word in (title.split()[0], title.split()[-1])})
    products = [
        (
            f"{words[number % len(words)]} {kind} {words[number // 7 % len(words)]} {'x' * (number + 1)}",
            kind,
            category,
        )
        for number in range(130)
        for category, kinds in KINDS.items()
        for kind in kinds
    ]
    truth = {title: category for title, _, category in products}
    rows = [(title, RULES.get(kind, category)) for title, kind, category in products]
    data = write_csv(folder / "shop.csv", [("title", "category"), *rows])

    def train_into(name, *options):
        assert run(train, "--data", data, "--learning-rate", 3e-3, "--out", folder / name, *options) == 0
        return folder / name

    def review(run_folder, count):
        lines = read_csv(run_folder / "review_queue.csv")
        for line in lines[:count]:
            line["reviewed_category"] = truth[line["title"]]
        return write_csv(
            folder / f"{run_folder.name}.csv", [list(lines[0]), *(line.values() for line in lines)]
        )

    first = train_into("first", "--encoder", encoder, "--epochs", 3)
    second = train_into("second", "--encoder", encoder, "--epochs", 3, "--corrections", review(first, 100))
    third = train_into("third", "--init-from", first, "--corrections", review(second, 10))
    return truth, first, second, third


def share_right(folder, truth):
    lines = [line for line in read_csv(folder / "label_audit.csv") if not line["reviewed_category"]]
    return sum(line["suggested_category"] == truth[line["title"]] for line in lines) / len(lines)


def test_reviews_reach_similar_rows_also_from_an_earlier_model(loop):
    truth, *folders = loop
    first, second, third = (share_right(folder, truth) for folder in folders)
    assert first < 0.7 and second > 0.95 and third > 0.95


def test_the_queue_has_the_audits_columns_and_keeps_earlier_reviews(loop):
    _, first, second, third = loop
    queue, audit = read_csv(second / "review_queue.csv"), read_csv(second / "label_audit.csv")
    assert sorted(map(str, queue)) == sorted(map(str, audit))
    assert [bool(line["reviewed_category"]) for line in queue] == [False] * 680 + [True] * 100
    assert metrics_of(first)["label_model"] is None
    assert metrics_of(third)["label_model"]["reviews"] == 110


def test_the_audit_judges_the_given_labels_and_names_the_rules(loop):
    truth, _, second, _ = loop
    lines = read_csv(second / "label_audit.csv")
    mistakes = [
        (float(line["suspicion"]) > 0.5) != (line["category"] != truth[line["title"]]) for line in lines
    ]
    assert sum(mistakes) < 0.03 * len(lines)
    assert lines[0]["weight"] == "0"
    groups = read_csv(second / "label_groups.csv")[:2]
    assert {(group["category"], group["suggested_category"], group["telling_word"]) for group in groups} == {
        ("Cables", "Mugs", "tea"),
        ("Mugs", "Headphones", "earbuds"),
    }
    assert "are in <b>Cables</b> and look like" in (second / "report.html").read_text()


def test_scores_and_limits_follow_the_true_labels(loop):
    _, first, second, _ = loop
    metrics = metrics_of(second)
    assert metrics_of(first)["estimated_true_accuracy"] is None
    assert metrics["test"]["micro_accuracy"] < 0.8 and metrics["estimated_true_accuracy"] > 0.9
    assert metrics["automatic_acceptance"][0]["accepted_share"] > 0.8


def test_overwrite_replaces_the_new_files_but_never_a_typed_review(loop, encoder, tmp_path, capsys):
    _, first, second, _ = loop
    out = shutil.copytree(second, tmp_path / "run")
    options = "--data", first.parent / "shop.csv", "--encoder", encoder, "--max-steps", 1, "--overwrite"
    assert run(train, *options, "--out", out) == 0
    shutil.copy(first.parent / "first.csv", out / "review_queue.csv")
    assert run(train, *options, "--out", out) == 1
    assert "100 typed reviews that would be lost" in capsys.readouterr().err


def test_a_stopped_run_with_reviews_ends_as_it_would_have(loop, encoder, tmp_path, monkeypatch):
    folder = loop[1].parent
    options = "--data", folder / "shop.csv", "--encoder", encoder, "--corrections", folder / "first.csv"
    options += "--max-steps", 8, "--out"
    assert run(train, *options, tmp_path / "whole") == 0
    interrupt(monkeypatch, *options, tmp_path / "stopped")
    assert run(train, *options, tmp_path / "stopped", "--resume") == 0
    assert read_csv(tmp_path / "stopped/label_audit.csv") == read_csv(tmp_path / "whole/label_audit.csv")


def test_meta_steps_are_skipped_after_the_label_model(loop):
    _, first, second, _ = loop
    assert [metrics_of(folder)["settings"]["recipe"]["meta_every"] for folder in (first, second)] == [8, 0]
