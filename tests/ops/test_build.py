"""The build, with and without its compilers."""

import importlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from pgmwn_fast import ops

ROOT = Path(__file__).parents[2]

needs_nvcc = pytest.mark.skipif(shutil.which("nvcc") is None, reason="needs nvcc")


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr


@pytest.mark.skipif(shutil.which("c++") is None, reason="needs a C++ compiler")
def test_the_install_built_the_cpu_kernels():
    assert set(ops.backends("cpu").values()) == {"cpp"}


@needs_nvcc
def test_the_install_built_the_cuda_module():
    assert callable(importlib.import_module("pgmwn_kernels._cuda").ldam_backward)


@needs_nvcc
def test_the_cuda_source_compiles_and_links(tmp_path):
    architectures = [f"-gencode=arch=compute_{number},code=sm_{number}" for number in (80, 90)]
    strict = ["-Werror=all-warnings", "-Xlinker=--no-undefined"]
    source, library = ROOT / "csrc/cuda/ldam.cu", tmp_path / "ldam.so"
    flags = ["-std=c++17", "-shared", "-Xcompiler=-fPIC", f"-I{ROOT / 'csrc'}"]
    run("nvcc", *flags, *architectures, *strict, source, "-o", library)
    assert b"backward_kernel" in library.read_bytes()


def test_an_install_without_a_compiler_works_and_says_so(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for folder in ("csrc", "kernels", "pgmwn_fast"):
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    for file in ("setup.py", "pyproject.toml", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / file, source)
    bare = {name: value for name, value in os.environ.items() if name not in ("CXX", "CUDA_HOME")} | {
        "PATH": ""
    }
    log = run(sys.executable, "setup.py", "build", "--build-lib", site, cwd=source, env=bare)
    assert "was not built; the ops still work" in log
    assert (site / "pgmwn_fast/py.typed").exists() and (site / "pgmwn_kernels/order.py").exists()

    # -S skips the hooks of an editable install, which would find the checkout's compiled modules.
    program = (
        "import torch; from pgmwn_fast.ops import *;"
        "print(set(backends('cpu').values()), verify_kernels('cpu'));"
        "print(nearest_category_distance(torch.eye(2))[1])"
    )
    search_path = os.pathsep.join([str(site), *sys.path])
    output = run(sys.executable, "-S", "-c", program, cwd=site, env=os.environ | {"PYTHONPATH": search_path})
    assert "{'torch'}" in output and "was not built" in output and "tensor([1, 0])" in output


def test_importing_the_ops_loads_nothing_beyond_torch():
    program = (
        "import sys, torch; before = set(sys.modules); import pgmwn_fast.ops;"
        "print(sorted({name.partition('.')[0] for name in set(sys.modules) - before} - sys.stdlib_module_names))"
    )
    assert run(sys.executable, "-c", program).strip() == "['pgmwn_fast', 'pgmwn_kernels']"
