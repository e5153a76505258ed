"""The label-distribution-aware margin loss, with a weight per row."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pgmwn_fast.ops.checks import as_indices, cast, check_companion, compute_dtype
from pgmwn_fast.ops.dispatch import LDAM, choose, kernels_can_read
from pgmwn_fast.ops.ldam import fused, reference


def ldam_margins(class_counts: Tensor | Sequence[float], max_margin: float = 0.5) -> Tensor:
    """[C] margins `max_margin * (n_min / n_j) ** 0.25`. An empty class counts as the rarest other one."""
    counts = torch.as_tensor(class_counts)
    if counts.ndim != 1 or len(counts) == 0:
        raise ValueError(f"class_counts must have shape [C] with C >= 1, got {list(counts.shape)}")
    readable = counts.is_cpu and not torch.compiler.is_compiling() and kernels_can_read(counts)
    if readable and not bool((counts >= 0).all()):
        raise ValueError(f"class_counts must be 0 or more, got {counts.min().item()}")
    counts = counts.to(torch.promote_types(counts.dtype, torch.get_default_dtype()))
    present = counts > 0
    rarest = torch.where(present, counts, torch.inf).amin()
    return max_margin * torch.where(present, rarest / torch.where(present, counts, 1.0), 1.0) ** 0.25


def check_settings(scale: float, label_smoothing: float, reduction: str) -> None:
    """Rejects the scalar arguments that the loss is not defined for."""
    if not 0 < scale < float("inf"):
        raise ValueError(f"scale must be positive and finite, got {scale}")
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must lie in [0, 1], got {label_smoothing}")
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}")


def weighted_ldam_loss(
    logits: Tensor,
    target: Tensor,
    margins: Tensor,
    weight: Tensor | None = None,
    *,
    scale: float = 30.0,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
    impl: str = "auto",
) -> Tensor:
    """Row i gives `weight[i] * CE(scale * (logits[i] - margins[target[i]] * onehot), target[i])`.

    Args:
        logits: [N, C]. The default `scale` suits cosines; pass `scale=1` for unbounded logits.
        target: [N] class indices. A row with -100 gives 0 and still counts in N.
        margins: [C], usually from `ldam_margins`. Zeros give cross-entropy.
        weight: [N] or [N, 1], differentiable.
        reduction: "mean" divides the sum by N; "sum"; "none" returns [N].
        impl: "auto", "torch", "cpp" or "cuda".

    Returns:
        The loss, in float64 for float64 logits and in float32 otherwise.
    """
    check_settings(scale, label_smoothing, reduction)
    if logits.ndim != 2 or logits.shape[1] == 0:
        raise ValueError(f"logits must have shape [N, C] with C >= 1, got {list(logits.shape)}")
    rows, classes = logits.shape
    dtype = compute_dtype("logits", logits)
    check_companion("target", target, (rows,), "logits", logits)
    check_companion("margins", margins, (classes,), "logits", logits)
    target, margins = as_indices("target", target), cast(margins, dtype)
    if weight is not None:
        is_column = weight.ndim == 2
        check_companion("weight", weight, (rows, 1) if is_column else (rows,), "logits", logits)
        weight = cast(weight.squeeze(1) if is_column else weight, dtype)

    has_kernel = choose(LDAM, impl, logits, target, margins, weight) != "torch" and not margins.requires_grad
    loss = fused.ldam_loss if has_kernel else reference.ldam_loss
    return loss(logits, target, margins, weight, scale, label_smoothing, reduction)
