"""The distance from a category to its nearest neighbour."""

import torch
from torch import Tensor

from pgmwn_fast.ops.checks import as_indices, check_companion, compute_dtype
from pgmwn_fast.ops.dispatch import NEAREST, choose
from pgmwn_fast.ops.nearest import fused, reference


def nearest_category_distance(
    embeddings: Tensor, rows: Tensor | None = None, *, impl: str = "auto"
) -> tuple[Tensor, Tensor]:
    """Minus the cosine to the nearest other category, and that category's index.

    Mutual neighbours get equal bits. A zero vector has cosine 0 to everything and takes no gradient.
    A lone category gets the largest distance, 1, and the index -1.

    Args:
        embeddings: [C, D], differentiable.
        rows: [R] categories to answer for, repeats allowed; all C by default.
        impl: "auto", "torch", "cpp" or "triton".

    Returns:
        Distances [R], in float64 for float64 embeddings and in float32 otherwise, and int64 indices [R].
    """
    if embeddings.ndim != 2:
        raise ValueError(f"embeddings must have shape [C, D], got {list(embeddings.shape)}")
    dtype = compute_dtype("embeddings", embeddings)
    if rows is not None:
        if rows.ndim != 1:
            raise ValueError(f"rows must have shape [R], got {list(rows.shape)}")
        check_companion("rows", rows, rows.shape, "embeddings", embeddings)
        rows = as_indices("rows", rows)

    kernel = choose(NEAREST, impl, embeddings, rows)
    categories = embeddings.shape[0]
    if kernel != "torch" and categories >= 2 and (rows is None or rows.shape[0] > 0):
        return fused.nearest_distance(embeddings, rows, kernel)

    rows = reference.queried(embeddings, rows)
    if categories < 2:
        # Zeros that check `rows` and keep the result on the autograd graph.
        zeros = embeddings[:, :0].sum(1, dtype=dtype).index_select(0, rows)
        return zeros + 1, torch.full_like(rows, -1)
    nearest = reference.nearest_index(embeddings, rows)
    return reference.pair_distance(embeddings, rows, nearest), nearest
