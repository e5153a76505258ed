"""Defines the nearest-category distance in plain torch. The kernels are tested against this, and fall back to it.

It differentiates to any order, reads no value back to the host and has static shapes. The public function has
checked its arguments.
"""

import contextlib

import torch
import torch.nn.functional as F
from torch import Tensor

from pgmwn_fast.ops.checks import compute_dtype

_SEARCH_BLOCK_ELEMENTS = 1 << 23


def _unit_rows(embeddings: Tensor) -> Tensor:
    """Rows of length 1. A zero row stays zero and takes no gradient."""
    table = embeddings.to(compute_dtype("embeddings", embeddings)).contiguous()
    squares = table.square().sum(1, keepdim=True)
    nonzero = squares > 0
    return table * torch.where(nonzero, torch.where(nonzero, squares, 1.0).rsqrt(), 0.0)


def _without_autocast(device_type: str) -> contextlib.AbstractContextManager:
    return contextlib.nullcontext() if device_type == "meta" else torch.autocast(device_type, enabled=False)


def queried(embeddings: Tensor, rows: Tensor | None) -> Tensor:
    """`rows`, or every category without it."""
    return torch.arange(embeddings.shape[0], device=embeddings.device) if rows is None else rows


def nearest_index(embeddings: Tensor, rows: Tensor) -> Tensor:
    """[R] the other category with the largest cosine to each of `rows`; the lowest index among equals."""
    unit = _unit_rows(embeddings.detach())
    categories = torch.arange(len(unit), device=unit.device)
    nearest = []
    for block in rows.split(max(_SEARCH_BLOCK_ELEMENTS // len(unit), 1)):
        with _without_autocast(unit.device.type):
            cosines = F.embedding(block, unit) @ unit.T
        # NaN goes below every cosine, so that one broken row is not everyone's neighbour.
        nearest.append(torch.where(block[:, None] == categories, -3.0, cosines.nan_to_num(-2.0)).argmax(1))
    return torch.cat(nearest)


def pair_distance(embeddings: Tensor, rows: Tensor, others: Tensor) -> Tensor:
    """[R] minus the cosine between `rows` and `others`, with the same bits for (a, b) and (b, a)."""
    unit = _unit_rows(embeddings)
    # Unlike indexing, an embedding look-up has a repeatable backward on both the CPU and CUDA.
    products = F.embedding(rows, unit) * F.embedding(others, unit)
    # CUDA's order of summation follows a row's alignment, so all rows get the same one.
    return -F.pad(products, (0, -products.shape[1] % 8)).sum(1)
