"""Chooses the device and the precision."""

import ctypes
import platform

import torch

from pgmwn_fast.errors import UserError

_MMAP_THRESHOLD, _TRIM_THRESHOLD = -3, -1  # glibc's numbers for mallopt


def keep_freed_memory() -> None:
    """By default glibc hands a step's temporaries back to the system, and the next step faults them in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_MMAP_THRESHOLD, 1 << 27)
        mallopt(_TRIM_THRESHOLD, 1 << 30)


def choose_device(name: str | None) -> torch.device:
    if name == "cuda" and not torch.cuda.is_available():
        raise UserError("--device cuda was given, but torch finds no CUDA device")
    return torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))


def mixed_precision(device: torch.device) -> torch.dtype | None:
    """The dtype of products under --amp. None on a CPU that only emulates bfloat16, several times slower."""
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    has_instructions = any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16")))
    # ONEDNN_MAX_CPU_ISA can forbid them.
    return torch.bfloat16 if has_instructions and torch.ops.mkldnn._is_mkldnn_bf16_supported() else None


def seed_generator(device: torch.device, seed: int) -> None:
    """A CUDA graph copies its generator's seed and offset to the device at each replay."""
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
    else:
        torch.default_generator.manual_seed(seed)
