"""Makes writes survive a crash, and fail in plain words."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pgmwn_fast.errors import UserError


def flush_to_disk(path: Path) -> None:
    """Waits until the file is on disk. Otherwise a power cut after a rename can leave the new name empty."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    """Turns a failed write within the block into an error that names `folder`."""
    try:
        yield
    except Exception as error:
        # safetensors and tokenizers pass on Rust's message in exceptions of other types.
        if not isinstance(error, OSError) and "os error" not in str(error):
            raise
        raise UserError(f"cannot write to {folder}: {error}") from error
