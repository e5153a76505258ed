"""Finds the compiled modules that this machine can run. Either may be None.

They are installed in `pgmwn_kernels`. Python run from a checkout imports `pgmwn_fast` from there, and would miss
any compiled module that an install had put inside that package.
"""

import importlib
from functools import cache
from types import ModuleType
from typing import Any

import torch

# Widest first. Each is a build of the same source; see setup.py.
_VECTOR_SETS = ("avx512", "avx2", "baseline")

# Matches `Dtype` in csrc/common.h.
DTYPE_CODES = {torch.float64: 0, torch.float32: 1, torch.bfloat16: 2, torch.float16: 3, torch.int64: 4}


def _load(name: str) -> Any:
    try:
        return importlib.import_module(f"pgmwn_kernels.{name}")
    except ImportError:
        return None


def runnable_cpu_builds() -> dict[str, Any]:
    """Returns the C++ builds that this processor can run, by instruction set, widest first."""
    widest = torch.backends.cpu.get_cpu_capability().lower()
    first = _VECTOR_SETS.index(widest) if widest in _VECTOR_SETS else -1
    builds = {name: _load(f"_cpu_{name}") for name in _VECTOR_SETS[first:]}
    return {name: module for name, module in builds.items() if module is not None}


def _load_cuda() -> Any:
    module = _load("_cuda") if torch.version.cuda else None
    # A driver that runs torch is only known to run CUDA releases up to torch's own.
    if module is None or module.cuda_major > int(str(torch.version.cuda).split(".")[0]):
        return None
    return module


cpu: Any = next(iter(runnable_cpu_builds().values()), None)
cuda: Any = _load_cuda()


@cache
def triton_kernels(name: str) -> ModuleType:
    """Imports a module of Triton kernels on its first use, since Triton is optional and slow to import."""
    return importlib.import_module(f"pgmwn_kernels.{name}")


def address(tensor: torch.Tensor | None) -> int:
    """Returns the pointer that the compiled modules take for an optional tensor."""
    return 0 if tensor is None else tensor.data_ptr()
