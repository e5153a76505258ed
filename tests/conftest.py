import os
import signal
from contextlib import nullcontext

import pytest
import torch
from hypothesis import HealthCheck, settings

from benchmarks.cuda_path import cuda_path_on_cpu
from tests.runs import data, encoder, trained  # noqa: F401

# tests/ops/test_triton.py runs some test files again with this set, which has to precede Triton's import.
INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.register_profile("few", settings.get_profile("seeded"), max_examples=8)
settings.load_profile("seeded")

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
if "PYTEST_XDIST_WORKER" in os.environ:  # threads that wait for a busy core make torch many times slower
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def each_device(request):
    return torch.device(request.param)


@pytest.fixture(params=["interpreter"] if INTERPRETING else [pytest.param("cuda", marks=pytest.mark.gpu)])
def triton_device(request):
    """A device whose tensors take the Triton kernels."""
    with cuda_path_on_cpu() if INTERPRETING else nullcontext():
        yield torch.device("cpu" if INTERPRETING else "cuda")


@pytest.fixture(params=[torch.float16] if INTERPRETING else [torch.float16, torch.bfloat16], ids=str)
def half_dtype(request):
    """The interpreter multiplies bfloat16 wrongly."""
    return request.param
