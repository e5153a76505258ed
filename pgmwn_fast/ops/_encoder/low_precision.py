"""Gives a pass its weights in the dtype of its products, in at most one launch."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

# By the address of a flat buffer. Virtual and perturbed weights lie elsewhere, and so never meet a stale copy.
_current_copies: dict[int, Tensor] = {}


@contextmanager
def kept_current(copies: Mapping[Tensor, Tensor]) -> Iterator[None]:
    """Fills the copy of each flat buffer, and offers it to `low_precision`.

    Within the block, whatever changes a buffer must change its copy too.
    """
    for flat, copy in copies.items():
        _current_copies[flat.data_ptr()] = copy.copy_(flat.detach())
    try:
        yield
    finally:
        for flat in copies:
            del _current_copies[flat.data_ptr()]


def low_precision(weights: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """Returns `weights` in `dtype`, detached: as views of a copy that is kept current, or else converted now."""
    results, sources, converted = [], [], []
    for weight in weights:
        copy = _current_copies.get(weight.untyped_storage().data_ptr())
        if weight.dtype == dtype:
            results.append(weight.detach())
        elif copy is not None and copy.dtype == dtype:
            results.append(copy.as_strided(weight.shape, weight.stride(), weight.storage_offset()))
        else:
            results.append(torch.empty_like(weight, dtype=dtype))
            sources.append(weight.detach())
            converted.append(results[-1])
    if sources:
        torch._foreach_copy_(converted, sources)
    return results
