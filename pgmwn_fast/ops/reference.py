"""Each op in plain torch: the definition that kernels are tested against, and their fallback.

These differentiate to any order, read no value back to the host and have static shapes.
Their arguments have been checked by the public functions.
"""

import contextlib
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .checks import compute_dtype

IGNORED_TARGET = -100

# Matches `Pairs` in csrc/cpu/order.h and the Triton kernel.
ALL_PAIRS, WITHIN_GROUPS, ACROSS_GROUPS = 0, 1, 2

# softplus(x) equals x beyond this even in float64, which torch's default of 20 does not give.
_SOFTPLUS_THRESHOLD = 50

_SEARCH_BLOCK_ELEMENTS = 1 << 23


def ldam_log_probabilities(logits: Tensor, target: Tensor, margins: Tensor, scale: float) -> Tensor:
    """[N, C] log-softmax of the scaled logits, with the margin taken off each row's target."""
    counted = (target != IGNORED_TARGET)[:, None]
    label = target[:, None] * counted
    logits = torch.where(counted, logits.to(margins.dtype), 0.0)
    # Shifted first: beside a logit of 1e4, float32 would round the margin.
    shifted = logits - logits.detach().amax(1, keepdim=True)
    adjusted = shifted.scatter_add(1, label, -margins[:, None].gather(0, label))
    return (scale * adjusted).log_softmax(1)


def ldam_loss(
    logits: Tensor,
    target: Tensor,
    margins: Tensor,
    weight: Tensor | None,
    scale: float,
    smoothing: float,
    reduction: str,
) -> Tensor:
    """logits [N, C], target [N], margins [C] and weight [N], the last two in the compute dtype."""
    counted = target != IGNORED_TARGET
    log_probabilities = ldam_log_probabilities(logits, target, margins, scale)
    losses = -log_probabilities.gather(1, (target * counted)[:, None])[:, 0]
    if smoothing > 0:
        losses = (1 - smoothing) * losses - smoothing * log_probabilities.mean(1)
    losses = torch.where(counted, losses, 0.0)
    if weight is not None:
        losses = losses * torch.where(counted, weight, 0.0)
    if reduction == "none":
        return losses
    return losses.sum() / max(len(losses), 1) if reduction == "mean" else losses.sum()


def order_loss(
    scores: Tensor, keys: Tensor, group: Tensor | None, pairs: Sequence[int], coefficients: Sequence[float]
) -> Tensor:
    """scores and keys [P, N], group [N]; one rule for pairs and one coefficient for each of the P orders."""
    terms = []
    for score, key, rule, coefficient in zip(scores, keys, pairs, coefficients, strict=True):
        allowed = key[:, None] > key[None, :]
        if group is not None and rule != ALL_PAIRS:
            same_group = group[:, None] == group[None, :]
            allowed = allowed & (same_group if rule == WITHIN_GROUPS else ~same_group)
        # Masked before softplus too, or a non-finite score outside every pair would reach the gradient.
        gaps = torch.where(allowed, score[:, None] - score[None, :], 0.0)
        penalties = torch.where(allowed, F.softplus(gaps, threshold=_SOFTPLUS_THRESHOLD), 0.0)
        terms.append(coefficient * penalties.sum() / allowed.sum().clamp(min=1))
    return sum(terms[1:], terms[0])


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
