"""The Triton kernels without a GPU: run in the interpreter, and compiled for two architectures."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

triton = pytest.importorskip("triton")

from pgmwn_kernels import nearest, order  # noqa: E402
from triton.backends.compiler import GPUTarget  # noqa: E402
from triton.compiler import ASTSource  # noqa: E402

from .conftest import INTERPRETING  # noqa: E402

pytestmark = pytest.mark.skipif(INTERPRETING, reason="an interpreted kernel cannot be compiled")
each_architecture = pytest.mark.parametrize("architecture", [80, 90])

# What a block may use on the smallest GPUs of compute capability 8.
SHARED_MEMORY_BYTES = 99 * 1024


@pytest.mark.parametrize("tests", ["test_order.py", "test_nearest.py"])
def test_the_interpreter_passes_the_tests_of_the_other_back_ends(tests):
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        Path(__file__).with_name(tests),
    ]
    run = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert run.returncode == 0 and " passed" in run.stdout, run.stdout + run.stderr


def assert_compiles(kernel, architecture, types, constants, **options):
    """Arguments in neither `types` nor `constants` are sizes."""
    signature = {
        name: "constexpr" if name in constants else types.get(name, "i32") for name in kernel.arg_names
    }
    # Aligned pointers and widths let the compiler pipeline its loads, which takes the most shared memory.
    aligned = {
        (position,): [["tt.divisibility", 16]]
        for position, (name, kind) in enumerate(signature.items())
        if kind.startswith("*") or name == "width"
    }
    target = GPUTarget("cuda", architecture, 32)
    compiled = triton.compile(
        ASTSource(kernel, signature, constants, aligned), target=target, options=options
    )
    assert compiled.asm["cubin"]
    assert architecture > 80 or compiled.metadata.shared <= SHARED_MEMORY_BYTES


@each_architecture
@pytest.mark.parametrize(
    ("real", "constants"),
    [("fp32", {"ORDERS": 3, "RULES": 0b100110}), ("fp64", {"ORDERS": 1, "RULES": 0, "group": None})],
)
def test_the_order_kernel_compiles(architecture, real, constants):
    types = dict.fromkeys(["scores", "keys", "loss", "gradient"], f"*{real}")
    types |= {f"{position}_coefficient": "fp64" for position in ("first", "second", "third")}
    types |= {"group": "*i64", "workspace": "*fp64"}
    assert_compiles(order.order_loss_kernel, architecture, types, constants)


@each_architecture
@pytest.mark.parametrize(
    ("stored", "real", "tiling", "constants"),
    [
        ("fp32", "fp32", nearest.LARGE_TILES, {"rows": None}),
        ("bf16", "fp32", nearest.SMALL_TILES, {}),
        ("fp64", "fp64", nearest.SMALL_TILES, {}),
    ],
)
def test_the_nearest_kernels_compile(architecture, stored, real, tiling, constants):
    types = dict.fromkeys(["norms", "distance", "upstream"], f"*{real}")
    types |= dict.fromkeys(["table", "gradient"], f"*{stored}")
    types |= {"rows": "*i64", "nearest": "*i64", "finalists": "*fp64"}
    tiles = {
        "BLOCK_QUERIES": tiling.queries,
        "BLOCK_CANDIDATES": tiling.candidates,
        "BLOCK_DEPTH": tiling.depth,
    }
    options = {"num_warps": tiling.warps, "num_stages": tiling.stages}
    assert_compiles(nearest.search_kernel, architecture, types, constants | tiles, **options)
    assert_compiles(nearest.finish_kernel, architecture, types, constants)
    assert_compiles(nearest.backward_kernel, architecture, types, constants)
