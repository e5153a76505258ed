import ast
import re

import pytest

from pgmwn_fast import train
from pgmwn_fast.cli.main import COMMANDS, main
from pgmwn_fast.errors import UserError
from pgmwn_fast.training import ranks
from tests.runs import ROOT, run

FLAG = re.compile(r"(?<![\w-])--[a-z][a-z-]+")


def test_every_flag_that_a_message_names_exists(capsys):
    """Advice from any layer may quote a flag, and must not outlive it."""
    flags = {"--nproc-per-node"}  # torchrun's
    for command in COMMANDS:
        with pytest.raises(SystemExit):
            main([command, "--help"])
        flags |= set(re.findall(r"^  (?:-h, )?(--[a-z-]+)", capsys.readouterr().out, re.MULTILINE))
    for path in (ROOT / "pgmwn_fast").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Constant) and isinstance(node.value, str) and node.value != "--no-":
                assert set(FLAG.findall(node.value)) <= flags, path


def test_any_device_name_reaches_the_layer_that_knows_devices(monkeypatch, tmp_path, capsys):
    def refuse(name, timeout):
        raise UserError(f"no device {name}")

    monkeypatch.setattr(ranks, "started_ranks", refuse)
    assert run(train, "--device", "cuda:3", "--out", tmp_path) == 1
    assert "error: no device cuda:3" in capsys.readouterr().err
