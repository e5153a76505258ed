"""Chooses the device and the precision."""

import ctypes
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from pgmwn_fast.errors import UserError

_MMAP_THRESHOLD, _TRIM_THRESHOLD = -3, -1  # glibc's numbers for mallopt
_NO_MEMORY = re.compile(
    "can't allocate memory|not enough memory|out of memory|bad_alloc|could not create a primitive$"
)


def keep_freed_memory() -> None:
    """By default glibc hands a step's temporaries back to the system, and the next step faults them in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_MMAP_THRESHOLD, 1 << 27)
        mallopt(_TRIM_THRESHOLD, 1 << 30)


def return_freed_memory() -> None:
    """Between phases. The next one's large arrays get new pages, and would not reuse those that are kept."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def naming_lack_of_memory(rows: int) -> Iterator[None]:
    """Around a step that runs `rows` rows at once."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # torch's allocator for the CPU and oneDNN raise plain RuntimeErrors.
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and not _NO_MEMORY.search(str(error)):
            raise
        advice = f"--micro-batch-size {max(rows // 4, 1)}, which keeps the mathematics, or " * (rows > 1)
        raise UserError(
            f"out of memory with {rows} rows at once: give {advice}a lower --max-tokens or a smaller --encoder"
        ) from error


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
