"""Runs the examples of the README and the docs, on a tiny encoder in place of the default one."""

import re
import shlex
from pathlib import Path

import pytest

from pgmwn_fast.cli.main import main
from pgmwn_fast.data.demo import demo_catalogue, demo_pairs
from pgmwn_fast.models import languages
from tests.runs import ROOT, read_csv, write_csv

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    found = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)
    return [text for name, text in found if name == language]


@pytest.fixture(autouse=True)
def users_folder(tmp_path, monkeypatch, encoder):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(languages, "DEFAULT_ENCODER", str(encoder))
    demo = demo_catalogue(100)
    rows = [(title.split()[0], title, label) for title, label in zip(demo.titles, demo.labels, strict=True)]
    for name in ("products.csv", "new.csv", "checked.csv"):
        write_csv(tmp_path / name, [("brand", "title", "category"), *rows])
    write_csv(tmp_path / "fryers.csv", [("title", "category"), ("hot air fryer, 4 l", "Air Fryers")])
    write_csv(tmp_path / "reviewed.csv", [("row", "reviewed_category"), (1, "Mugs")])
    pairs = demo_pairs(100)
    rows = zip(pairs.queries, pairs.titles, pairs.labels, ["us", "es"] * 50, strict=True)
    write_csv(tmp_path / "pairs.csv", [("query", "product_title", "esci_label", "product_locale"), *rows])


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name
)
def test_python_examples(page):
    names = {}
    for block in blocks(page, "python"):
        exec(compile(block, page.name, "exec"), names)


@pytest.mark.parametrize(
    ("page", "output"),
    [
        ("README.md", "categorized.csv"),
        ("docs/training.md", "categorized.csv"),
        ("docs/relevance.md", "ranked.csv"),
        ("docs/updating.md", "model-4/label_audit.csv"),
        ("docs/serving.md", "categorized.csv"),
    ],
)
def test_commands(page, output):
    if page in ("docs/updating.md", "docs/serving.md"):  # they start from trained models
        for name in ("model", "old-model"):
            assert main(["train", "--data", "products.csv", "--max-steps", "2", "--out", name]) == 0
    lines = [line for block in blocks(ROOT / page, "") for line in block.splitlines()]
    for line in lines:
        if (
            line.startswith("pgmwn-fast ") and "train.csv" not in line
        ):  # that is the public data behind a table
            assert main(shlex.split(line, comments=True)[1:]) == 0, line
    assert len(read_csv(Path(output))) == 100


def test_the_inspect_example(capsys):
    assert main(shlex.split(blocks(ROOT / "docs/data.md", "")[0])[1:]) == 0
    assert "100 used" in capsys.readouterr().out


def test_the_settings_example():
    Path("settings.toml").write_text(*blocks(ROOT / "docs/training.md", "toml"))
    assert main(["train", "--settings", "settings.toml"]) == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8")):
        assert (page.parent / target).exists(), target
