"""Helpers and fixtures for the tests that run whole commands."""

import csv
import json
from pathlib import Path

import pytest

from pgmwn_fast import train
from pgmwn_fast.data.demo import demo_catalogue
from tests.tiny import save_tiny_encoder

ROOT = Path(__file__).parents[1]
# Written by the releases that had these formats, and never made anew: every later release must open them.
SAVED = ROOT / "tests/saved"

ODD_ROWS = [
    ("007", "=1+1 mug", "Mugs"),
    ("no-title", "", "Mugs"),
    ("no-label", "tea cup", ""),
    ("NA", "two\nlines", "Solo"),
]


def write_csv(path, rows):
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(rows)
    return path


def read_csv(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def metrics_of(folder):
    return json.loads((folder / "metrics.json").read_text())


def run(command, *arguments):
    return command.main([str(argument) for argument in arguments])


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    return save_tiny_encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    demo = demo_catalogue()
    rows = [(f"p{number}", *row) for number, row in enumerate(zip(demo.titles, demo.labels, strict=True))]
    return write_csv(
        tmp_path_factory.mktemp("data") / "items.csv", [("sku", "title", "category"), *ODD_ROWS, *rows]
    )


@pytest.fixture(scope="session")
def trained(tmp_path_factory, encoder, data):
    out = tmp_path_factory.mktemp("run")
    assert (
        run(train, "--data", data, "--encoder", encoder, "--out", out, "--learning-rate", 3e-3, "--epochs", 5)
        == 0
    )
    return out
