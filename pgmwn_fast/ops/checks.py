"""Input checks and dtype rules that the ops share. None of them reads a tensor's values."""

import torch
from torch import Tensor

_COMPUTE_DTYPES = {
    torch.float64: torch.float64,
    torch.float32: torch.float32,
    torch.bfloat16: torch.float32,
    torch.float16: torch.float32,
}


def compute_dtype(name: str, tensor: Tensor) -> torch.dtype:
    """The dtype of an op's arithmetic and result: 16-bit inputs are widened to float32."""
    if tensor.dtype not in _COMPUTE_DTYPES:
        raise ValueError(f"{name} must be float64, float32, bfloat16 or float16, got {tensor.dtype}")
    return _COMPUTE_DTYPES[tensor.dtype]


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`tensor.to(dtype)`, without the microsecond that call takes to do nothing."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def as_indices(name: str, tensor: Tensor) -> Tensor:
    """`tensor` as int64."""
    if tensor.dtype == torch.int64:
        return tensor
    if tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool:
        raise ValueError(f"{name} must hold integers, got {tensor.dtype}")
    return tensor.long()


def check_companion(name: str, tensor: Tensor, shape: tuple[int, ...], main_name: str, main: Tensor) -> None:
    """Requires `tensor` to have `shape` and to lie on the device of the op's main input."""
    if tensor.shape != shape:
        raise ValueError(
            f"{name} must have shape {list(shape)} to match {main_name} of shape {list(main.shape)}, "
            f"got {list(tensor.shape)}"
        )
    if tensor.device != main.device:
        raise ValueError(f"{name} is on {tensor.device} but {main_name} is on {main.device}")
