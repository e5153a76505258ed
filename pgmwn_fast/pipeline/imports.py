"""Makes a command's slow imports quicker."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def lasting_objects() -> Iterator[None]:
    """Keeps the garbage collector from walking, again and again, the millions of objects that imports make."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
