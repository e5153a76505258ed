"""Installs a copy of the checkout as the README says, and trains from it."""

import os
import re
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.runs import ROOT, SAVED, metrics_of

pytestmark = pytest.mark.skipif(shutil.which("c++") is None, reason="needs a C++ compiler")

ENVIRONMENT = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "CUDA_HOME")}


def output_of(*command, cwd, **variables):
    result = subprocess.run(
        list(map(str, command)), cwd=cwd, env=ENVIRONMENT | variables, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def new_python(folder, without):
    """Makes an environment that links all that this one has installed, except the names that match `without`."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    for installed in site.getsitepackages():
        for entry in Path(installed).glob("*"):
            if not re.search(without, entry.name) and not (packages / entry.name).exists():
                (packages / entry.name).symlink_to(entry)
    return folder / "bin/python"


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """What a fresh clone has for the build: no compiled module."""
    copy = tmp_path_factory.mktemp("checkout")
    for folder in ("csrc", "kernels", "pgmwn_fast"):
        shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    for file in ("setup.py", "pyproject.toml", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / file, copy)
    return copy


@pytest.fixture(scope="module")
def python(checkout, tmp_path_factory):
    """The Python of a new environment, after `pip install .` in the checkout."""
    # With no link to this project's own install, an editable one cannot stand in for a missing file.
    program = new_python(tmp_path_factory.mktemp("environment"), without="pgmwn")
    # nvcc takes long, and tests/ops/test_build.py covers it.
    paths = [
        path for path in os.get_exec_path() if not Path(path, "nvcc").exists() or Path(path, "c++").exists()
    ]
    paths.append(sysconfig.get_path("scripts"))  # for ninja
    install = ["install", "--no-deps", "--no-build-isolation", "--no-index", "."]
    output_of(program, "-m", "pip", *install, cwd=checkout, PATH=os.pathsep.join(paths))
    return program


@pytest.mark.parametrize("is_in_checkout", [True, False], ids=["from the checkout", "from elsewhere"])
def test_the_first_command_runs_on_the_kernels(is_in_checkout, python, checkout, encoder, tmp_path):
    folder, environment = checkout if is_in_checkout else tmp_path, python.parents[1]
    program = "import pgmwn_fast, pgmwn_kernels; print(pgmwn_fast.__file__); print(pgmwn_kernels.__file__)"
    package, kernels = map(Path, output_of(python, "-c", program, cwd=folder).splitlines())
    assert package.is_relative_to(checkout if is_in_checkout else environment)
    assert kernels.is_relative_to(environment)

    options = ["--encoder", encoder, "--max-steps", 2, "--device", "cpu"]
    output_of(python, "-m", "pgmwn_fast.train", "--amp", *options, cwd=folder)
    assert set(metrics_of(folder / "pgmwn-run")["backends"].values()) == {"cpp"}
    assert "--data" in output_of(environment / "bin/pgmwn-fast", "train", "--help", cwd=folder)


@pytest.mark.parametrize("has_kernels", [True, False], ids=["present", "absent"])
def test_a_model_loads_from_the_root_whether_or_not_transformers_has_its_kernels(has_kernels, tmp_path):
    """`transformers` imports a package named `kernels` if there is one, and the checkout has a folder of that name."""
    if has_kernels:
        pytest.importorskip("kernels.utils")
    program = (
        "import sys, kernels; from pgmwn_fast import Categorizer;"
        "print(kernels.__file__ is not None, *Categorizer.load(sys.argv[1]).predict(['slim graphic tee']))"
    )
    python = sys.executable if has_kernels else new_python(tmp_path, without="^kernels")
    # A release of transformers that depends on the package loads no model without it, unless it is told to.
    variables = {} if has_kernels else {"USE_HUB_KERNELS": "0"}
    printed = output_of(python, "-c", program, SAVED / "format_2/model", cwd=ROOT, **variables)
    assert printed.split() == [str(has_kernels), "T-Shirts"]
