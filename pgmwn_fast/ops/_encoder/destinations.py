"""Lets a backward pass make a large gradient where it is wanted, which saves a copy through main memory."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

from torch import Tensor

# autograd runs a GPU's backward pass in a thread of its own, which sees none of these.
_destinations: ContextVar[dict[Tensor, Tensor] | None] = ContextVar("destinations", default=None)


@contextmanager
def gradients_into(out: Mapping[Tensor, Tensor]) -> Iterator[None]:
    """Offers `out[parameter]` to one backward pass. Its caller still copies each gradient that is made elsewhere."""
    # Perturbed weights lie in their own gradient's place, and the pass still reads them.
    token = _destinations.set({p: target for p, target in out.items() if target.data_ptr() != p.data_ptr()})
    try:
        yield
    finally:
        _destinations.reset(token)


def take_destination(parameter: Tensor) -> Tensor | None:
    """Returns the place for a gradient of `parameter`, if any. Only its first use in a pass gets one."""
    return (_destinations.get() or {}).pop(parameter, None)
