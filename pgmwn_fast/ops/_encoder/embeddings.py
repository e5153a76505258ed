"""The sum of embedding look-ups, and rows scaled to length 1. Their kernels are Triton's."""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pgmwn_fast.ops.extension import triton_kernels
from pgmwn_fast.ops.launching import differentiable

_SHORTEST_LENGTH = 1e-12


def embedding_sum(
    tables: Sequence[Tensor], indices: Sequence[Tensor], dtype: torch.dtype, fused: bool
) -> Tensor:
    """Looks up `indices[k]` [T] in `tables[k]` [rows, D], and returns the sum over k as [T, D] of `dtype`."""

    def reference(*tables: Tensor) -> Tensor:
        return reduce(torch.add, map(F.embedding, indices, tables)).to(dtype)

    def kernel(*tables: Tensor) -> Any:
        return triton_kernels("embeddings").embedding_sum(tables, indices, dtype)

    return differentiable(kernel, reference, *tables) if fused else reference(*tables)


def unit_rows(matrix: Tensor, fused: bool) -> Tensor:
    """Divides each row of `matrix` by its length."""
    reference = partial(F.normalize, eps=_SHORTEST_LENGTH)
    if not fused or matrix.itemsize < 4:
        return reference(matrix)
    return differentiable(
        partial(triton_kernels("embeddings").unit_rows, epsilon=_SHORTEST_LENGTH), reference, matrix
    )
