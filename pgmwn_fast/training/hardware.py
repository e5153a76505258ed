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
    """Stops glibc from handing a step's temporaries back to the system, for the next step to fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_MMAP_THRESHOLD, 1 << 27)
        mallopt(_TRIM_THRESHOLD, 1 << 30)


def return_freed_memory() -> None:
    """Hands kept memory back between phases. The next one's large arrays get new pages, and would not reuse it."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def naming_lack_of_memory(rows: int) -> Iterator[None]:
    """Turns a failed allocation, in a step that runs `rows` rows at once, into advice."""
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
    """Returns the device that `name` stands for: cpu, cuda or cuda:N. None takes a GPU if there is one."""
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    if name == "cpu":
        return torch.device(name)
    match = re.fullmatch(r"cuda(?::([0-9]+))?", name)
    if match is None:
        raise UserError(f"--device must be cpu, cuda or cuda:N for one of several GPUs, not {name!r}")
    if not torch.cuda.is_available():
        raise UserError(f"--device {name} was given, but torch finds no CUDA device")
    index, count = int(match[1] or torch.cuda.current_device()), torch.cuda.device_count()
    if index >= count:
        raise UserError(f"--device {name} was given, but the last GPU here is cuda:{count - 1}")
    return torch.device("cuda", index)


def mixed_precision(device: torch.device) -> torch.dtype | None:
    """Returns the dtype of products under --amp, or None on a CPU that only emulates bfloat16, and slowly."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            return (
                torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
            )
    has_instructions = any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16")))
    # ONEDNN_MAX_CPU_ISA can forbid them.
    return torch.bfloat16 if has_instructions and torch.ops.mkldnn._is_mkldnn_bf16_supported() else None
