"""The Triton kernels without a GPU: run in the interpreter, and compiled for three architectures."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy
import pytest
import torch

triton = pytest.importorskip("triton")

from pgmwn_kernels import nearest, order  # noqa: E402
from triton.backends.compiler import GPUTarget  # noqa: E402

from benchmarks.cuda_path import cuda_path_on_cpu  # noqa: E402
from pgmwn_fast.ops import dispatch, trials  # noqa: E402
from pgmwn_fast.ops._encoder.attention import PackedAttention  # noqa: E402
from pgmwn_fast.ops.extension import triton_kernels  # noqa: E402
from tests.conftest import INTERPRETING  # noqa: E402

pytestmark = pytest.mark.skipif(INTERPRETING, reason="an interpreted kernel cannot be compiled")

# What a block may use. Code for sm_80 also runs on the smaller GPUs of that generation.
SHARED_MEMORY_BYTES = {80: 99 * 1024, 89: 99 * 1024, 90: 227 * 1024}


@pytest.mark.skipif(
    triton.__version__.startswith("3.6") and numpy.lib.NumpyVersion(numpy.__version__) >= "2.4.0",
    reason="this interpreter's loops fail on this NumPy",
)
@pytest.mark.parametrize(
    ("tests", "profile"),
    [
        ("ops/test_order.py", "seeded"),
        ("ops/test_nearest.py", "seeded"),
        ("ops/test_layers.py", "few"),
        ("ops/test_triton_ops.py", "few"),
        ("training/test_triton_steps.py", "few"),
    ],
)
def test_the_interpreter_passes_the_tests_of_the_other_back_ends(tests, profile):
    options = "-q", "-p", "no:cacheprovider", "--hypothesis-profile", profile
    command = [sys.executable, "-m", "pytest", *options, Path(__file__).parents[1] / tests]
    run = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert run.returncode == 0 and " passed" in run.stdout, run.stdout + run.stderr


@pytest.fixture(params=SHARED_MEMORY_BYTES, ids="sm_{}".format)
def compiled(request, monkeypatch):
    """Turns every launch into a compilation for one architecture, and collects the compiled kernels."""
    architecture, kernels = request.param, []
    absent_gpu = SimpleNamespace(
        get_current_device=lambda: -architecture,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )
    monkeypatch.setattr(triton.runtime.jit, "driver", SimpleNamespace(active=absent_gpu))
    run = triton.JITFunction.run

    def compile_only(kernel, *arguments, **options):
        kernels.append(run(kernel, *arguments, **options | {"warmup": True}))

    monkeypatch.setattr(triton.JITFunction, "run", compile_only)
    return kernels


def assert_usable(kernels, count):
    assert len(kernels) == count
    for kernel in kernels:
        assert (
            kernel.asm["cubin"] and kernel.metadata.shared <= SHARED_MEMORY_BYTES[kernel.metadata.target.arch]
        )


def test_the_order_kernel_compiles(compiled):
    scores, group = torch.empty(3, 32), torch.empty(32, dtype=torch.int64)
    order.order_loss(scores, scores, group, (2, 1, 2), (0.1, 1.0, 0.03), torch.empty(()), scores)
    score = torch.empty(1, 1, dtype=torch.float64)
    order.order_loss(score, group[None, :1], None, (0,), (1.0,), score.new_empty(()), score)
    assert_usable(compiled, 2)
    assert "%first_coefficient: f64" in compiled[1].asm["ttir"]


@pytest.mark.parametrize(
    ("dtype", "categories", "width", "queries"),
    [
        (torch.float32, 2000, 64, None),
        (torch.float32, 229, 1, 32),
        (torch.bfloat16, 2000, 64, None),
        (torch.float64, 2000, 64, 1),
    ],
    ids=str,
)
def test_the_nearest_kernels_compile(compiled, dtype, categories, width, queries):
    table = torch.empty(categories, width, dtype=dtype)
    norms = torch.empty(categories, dtype=torch.promote_types(dtype, torch.float32))
    distance, index = norms[:queries], norms[:queries].long()
    rows = index if queries else None
    nearest.forward(table, norms, rows, distance, index)
    nearest.backward(table, norms, rows, index, distance, distance, table)
    assert_usable(compiled, 3)


@pytest.mark.parametrize("op", [dispatch.LAYERS, dispatch.WEIGHTING, dispatch.OPTIMIZER])
def test_every_private_kernel_compiles(compiled, op, monkeypatch):
    monkeypatch.setattr(
        torch.Tensor, "new_empty", torch.Tensor.new_zeros
    )  # no kernel runs, and indices must be valid
    with cuda_path_on_cpu():
        trials.TRIALS[op](trials.Trial("triton", torch.device("cpu"), torch.bfloat16))
    assert_usable(compiled, len(compiled))
    modules = {
        dispatch.LAYERS: ("attention", "layers", "embeddings", "sums"),
        dispatch.WEIGHTING: ("history", "weight_net"),
    }
    defined = {name for module in modules.get(op, ["adamw"]) for name in vars(triton_kernels(module))}
    assert {kernel.name for kernel in compiled} == {name for name in defined if name.endswith("_kernel")}


@pytest.mark.parametrize(
    ("dtype", "head_width"), [(torch.bfloat16, 128), (torch.float32, 64), (torch.float64, 32)], ids=str
)
def test_attention_fits_shared_memory_at_its_largest_tiles(compiled, dtype, head_width):
    qkv = torch.zeros(40, 3 * head_width, dtype=dtype, requires_grad=True)
    with cuda_path_on_cpu():
        PackedAttention(torch.arange(40)[None], dtype, 0.1, fused=True)(qkv, heads=1).sum().backward()
    assert_usable(compiled, 2)


def test_a_step_stays_within_its_launches_and_never_waits_for_the_device():
    from benchmarks.launches import traced_launches

    launches = traced_launches()
    assert launches["plain"]["attention_backward_kernel"] == 6 and launches["plain"]["adamw_kernel"] == 4
    assert launches["plain"].total() <= 200 and launches["meta"].total() <= 600
