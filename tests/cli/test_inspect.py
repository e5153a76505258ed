import os
import shlex
import subprocess
import sys

from pgmwn_fast import inspect
from pgmwn_fast.cli.main import main
from tests.data.files import PRODUCTS
from tests.runs import ROOT, run, write_csv


def test_it_shows_what_training_would_see_and_loads_no_model(tmp_path):
    rows = [("Name", "Category"), *PRODUCTS, ("Odd spoon", "Spoons"), ("Gift box", ""), ("", "Mugs")]
    script = "import sys; from pgmwn_fast.cli.main import main; main(); assert 'torch' not in sys.modules"
    command = [sys.executable, "-c", script, "inspect", write_csv(tmp_path / "items.csv", rows)]
    shown = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert "Text: Name. Label: Category." in shown
    assert "37 used, 2 left out" in shown and "1 with no text, 1 with no label" in shown
    assert "12  'Mugs', such as 'Large stoneware mug'" in shown and "1  'Spoons'" in shown


def test_label_columns_are_the_levels_of_one_path(tmp_path, capsys):
    rows = [("title", "a", "b", "c"), *((title, "Home", label, "") for title, label in PRODUCTS)]
    assert run(inspect, write_csv(tmp_path / "items.csv", rows), "--label-column", "a", "b", "c") == 0
    assert "12  'Home > Mugs'" in capsys.readouterr().out


def test_each_command_that_an_ambiguous_file_brings_can_be_run(tmp_path, capsys):
    rows = [("title", "Shop's category", "Feed category"), *((*row, f"All {row[1]}") for row in PRODUCTS)]
    assert run(inspect, write_csv(tmp_path / "my items.csv", rows)) != 0
    lines = capsys.readouterr().err.splitlines()
    commands = [shlex.split(line) for line in lines if line.strip().startswith("pgmwn-fast")]
    for command, name in zip(commands[:2], rows[0][1:], strict=True):
        assert main(command[1:]) == 0
        assert f"Label: {name}." in capsys.readouterr().out


def test_a_console_that_lacks_a_titles_characters_gets_escapes(tmp_path):
    items = write_csv(tmp_path / "items.csv", [("title", "category"), ("caf\xe9 mug", "Mugs")])
    command, variables = [sys.executable, "-m", "pgmwn_fast.inspect", items], {"PYTHONIOENCODING": "ascii"}
    done = subprocess.run(command, cwd=ROOT, env=os.environ | variables, capture_output=True, check=True)
    assert rb"such as 'caf\xe9 mug'" in done.stdout and not done.stderr
