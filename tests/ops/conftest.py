from dataclasses import dataclass
from functools import partial

import pytest
import torch

from pgmwn_fast import ops
from pgmwn_fast.ops import dispatch, extension
from tests.conftest import INTERPRETING

BACKENDS = [
    "cpu-torch",
    "cpu-avx512",
    "cpu-avx2",
    "cpu-baseline",
    pytest.param("cuda-torch", marks=pytest.mark.gpu),
    pytest.param("cuda-kernels", marks=pytest.mark.gpu),
]


@dataclass
class Backend:
    """The public functions with `impl` fixed, taking and returning CPU tensors."""

    device: str
    impls: dict

    def __post_init__(self):
        self.ldam = partial(self.call, ops.weighted_ldam_loss, dispatch.LDAM)
        self.pairwise = partial(self.call, ops.pairwise_order_loss, dispatch.ORDER)
        self.prior = partial(self.call, ops.prior_order_loss, dispatch.ORDER)
        self.nearest = partial(self.call, ops.nearest_category_distance, dispatch.NEAREST)

    def call(self, function, op, *tensors, **options):
        moved = [None if tensor is None else tensor.to(self.device) for tensor in tensors]
        result = function(*moved, impl=self.impls[op], **options)
        return tuple(part.cpu() for part in result) if isinstance(result, tuple) else result.cpu()


@pytest.fixture(params=["cpu-interpreter"] if INTERPRETING else BACKENDS)
def backend(request, monkeypatch):
    device, kind = request.param.split("-")
    if kind == "torch":
        return Backend(device, dict.fromkeys(dispatch.KERNELS[device], "torch"))
    if kind == "kernels":
        return Backend(device, dispatch.KERNELS["cuda"])
    if kind == "interpreter":
        return Backend(device, dispatch.KERNELS["cuda"] | {dispatch.LDAM: "auto"})
    builds = extension.runnable_cpu_builds()
    if kind not in builds:
        pytest.skip(f"no {kind} build runs here")
    monkeypatch.setattr(extension, "cpu", builds[kind])
    return Backend(device, dispatch.KERNELS["cpu"])


@pytest.fixture(params=[torch.float64, torch.float32, torch.bfloat16, torch.float16], ids=str)
def dtype(request):
    return request.param


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
