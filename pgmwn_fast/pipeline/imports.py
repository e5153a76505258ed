"""Makes a command's slow imports quicker."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def lasting_objects() -> Iterator[None]:
    """Keeps the garbage collector from walking, again and again, the millions of objects that imports make."""
    gc.disable()
    try:
        yield
    finally:
        if "triton" not in sys.modules:  # its bindings would list each frozen object as a leak, at exit
            gc.freeze()
        gc.enable()
