"""Chooses the back end that runs an op."""

import importlib.util
import os

import torch
from torch import Tensor
from torch.autograd import forward_ad

from pgmwn_fast.ops import extension

LDAM = "weighted_ldam_loss"
ORDER = "prior_order_loss"
NEAREST = "nearest_category_distance"
LAYERS = "encoder_layers"

KERNELS = {
    "cpu": {LDAM: "cpp", ORDER: "cpp", NEAREST: "cpp", LAYERS: "cpp"},
    "cuda": {LDAM: "cuda", ORDER: "triton", NEAREST: "triton"},
}

_LAYER_DTYPES = (torch.bfloat16, torch.float32, torch.float64)
_HAS_TRITON = importlib.util.find_spec("triton") is not None
_TRITON_INTERPRETS = os.environ.get("TRITON_INTERPRET") == "1"

# (op, device type) of the kernels that `verify_kernels` found wrong.
switched_off: set[tuple[str, str]] = set()


def obstacle(kernel: str, device: torch.device) -> str | None:
    """Why `kernel` cannot run on `device`, or None if it can."""
    if kernel == "cpp":
        if device.type != "cpu":
            return "the C++ kernels need CPU tensors"
        return None if extension.cpu else "the C++ extension was not built (reinstall with a C++ compiler)"
    if kernel == "triton" and not _HAS_TRITON:
        return "Triton is not installed"
    if kernel == "triton" and _TRITON_INTERPRETS:
        return None
    if device.type != "cuda" or torch.version.cuda is None:
        return f"the {kernel} kernels need tensors on an NVIDIA GPU"
    if kernel == "cuda":
        return (
            None if extension.cuda else "the CUDA extension was not built with an nvcc that suits this torch"
        )
    if torch.cuda.get_device_properties(device).major < 8:
        return "Triton needs compute capability 8.0 or later"
    return None


def _automatic(op: str, device: torch.device) -> str:
    device_type = device.type
    if op not in KERNELS.get(device_type, {}) or (op, device_type) in switched_off:
        return "torch"
    kernel = KERNELS[device_type][op]
    return "torch" if obstacle(kernel, device) else kernel


def backends(device: torch.device | str) -> dict[str, str]:
    """The back end that `impl="auto"` takes for each op on `device`: cpp, cuda, triton or torch."""
    device = torch.device(device)
    return {op: _automatic(op, device) for op in KERNELS.get(device.type, KERNELS["cuda"])}


def kernels_can_read(*tensors: Tensor | None) -> bool:
    """False where a kernel on raw pointers would miss something: a tangent, a batch or a subclass's logic."""
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return False
    if torch.compiler.is_compiling():
        return True
    for tensor in tensors:
        if tensor is not None and not (
            type(tensor) in (Tensor, torch.nn.Parameter) and torch._C._has_storage(tensor)
        ):
            return False
    return True


def has_layer_kernels(tensor: Tensor) -> bool:
    """Whether the encoder's and the tape's kernels can take `tensor`. Compilers and tracers get plain torch."""
    return (
        not torch.compiler.is_compiling()
        and tensor.is_cpu
        and extension.cpu is not None
        and tensor.dtype in _LAYER_DTYPES
        and (LAYERS, "cpu") not in switched_off
        and not torch._C._len_torch_dispatch_stack()
        and kernels_can_read(tensor)
    )


def choose(op: str, impl: str, first: Tensor, *others: Tensor | None) -> str:
    """The back end for one call of `op`, given the caller's `impl` and the call's tensors."""
    if impl == "auto":
        impl = _automatic(op, first.device)
    elif impl != "torch":
        known = ("auto", "torch", KERNELS["cpu"][op], KERNELS["cuda"][op])
        if impl not in known:
            raise ValueError(f"impl must be one of {known}, got {impl!r}")
        if reason := obstacle(impl, first.device):
            raise RuntimeError(f"impl={impl!r} cannot run on {first.device}: {reason}")
    return impl if first.numel() > 0 and kernels_can_read(first, *others) else "torch"
