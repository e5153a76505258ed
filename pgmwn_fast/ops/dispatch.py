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
WEIGHTING = "row_weighting"
OPTIMIZER = "adamw"

KERNELS = {
    "cpu": {LDAM: "cpp", ORDER: "cpp", NEAREST: "cpp", LAYERS: "cpp"},
    "cuda": {
        LDAM: "cuda",
        ORDER: "triton",
        NEAREST: "triton",
        LAYERS: "triton",
        WEIGHTING: "triton",
        OPTIMIZER: "triton",
    },
}

_CPP_LAYER_DTYPES = (torch.bfloat16, torch.float32, torch.float64)
_HAS_TRITON = importlib.util.find_spec("triton") is not None
_TRITON_INTERPRETS = os.environ.get("TRITON_INTERPRET") == "1"

# (op, device type) of the kernels that `verify_kernels` found wrong.
switched_off: set[tuple[str, str]] = set()


def obstacle(kernel: str, device: torch.device) -> str | None:
    """Says why `kernel` cannot run on `device`, or returns None if it can."""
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
    """Returns the back end that `impl="auto"` takes for each op on `device`: cpp, cuda, triton or torch."""
    device = torch.device(device)
    return {op: _automatic(op, device) for op in KERNELS.get(device.type, KERNELS["cuda"])}


def kernels_can_read(*tensors: Tensor | None) -> bool:
    """Returns False where a kernel on raw pointers would miss something: a tangent, a batch or a subclass's logic."""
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


def is_traced() -> bool:
    """Tells whether a compiler or a dispatch mode is watching, which cannot see into a kernel."""
    return torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() > 0


def _private_backend(op: str, tensor: Tensor) -> str:
    """The private ops are no custom ops, so whatever traces them gets plain torch."""
    return "torch" if is_traced() or not kernels_can_read(tensor) else _automatic(op, tensor.device)


def has_triton(op: str, tensor: Tensor) -> bool:
    """Tells whether the Triton kernels of a private `op` can take `tensor`."""
    return _private_backend(op, tensor) == "triton"


def has_cpp_layers(tensor: Tensor) -> bool:
    return tensor.dtype in _CPP_LAYER_DTYPES and _private_backend(LAYERS, tensor) == "cpp"


def has_layer_kernels(tensor: Tensor) -> bool:
    """Tells whether the encoder's and the tape's kernels, in C++ or in Triton, can take `tensor`."""
    return has_cpp_layers(tensor) or has_triton(LAYERS, tensor)


def choose(op: str, impl: str, first: Tensor, *others: Tensor | None) -> str:
    """Chooses the back end for one call of `op`, given the caller's `impl` and the call's tensors."""
    if impl == "auto":
        impl = _automatic(op, first.device)
    elif impl != "torch":
        known = ("auto", "torch", KERNELS["cpu"][op], KERNELS["cuda"][op])
        if impl not in known:
            raise ValueError(f"impl must be one of {known}, got {impl!r}")
        reason = obstacle(impl, first.device)
        if reason:
            raise RuntimeError(f"impl={impl!r} cannot run on {first.device}: {reason}")
    return impl if first.numel() > 0 and kernels_can_read(first, *others) else "torch"
