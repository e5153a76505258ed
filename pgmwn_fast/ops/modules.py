"""The losses as `nn.Module`s."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from pgmwn_fast.ops.checks import check_companion
from pgmwn_fast.ops.ldam import check_settings, ldam_margins, weighted_ldam_loss
from pgmwn_fast.ops.ldam.reference import IGNORED_TARGET, ldam_log_probabilities
from pgmwn_fast.ops.order import pairwise_order_loss, prior_order_loss


class WeightedLDAMLoss(nn.Module):
    """`weighted_ldam_loss` with its margins, from the classes' sizes, kept as a buffer.

    `class_weight` [C] acts as `weight` does in `F.cross_entropy`: the mean then divides by the sum of the
    counted rows' class weights instead of by N. It may be assigned later, for deferred reweighting.
    """

    margins: Tensor
    class_weight: Tensor | None

    def __init__(
        self,
        class_counts: Tensor | Sequence[float],
        max_margin: float = 0.5,
        *,
        scale: float = 30.0,
        label_smoothing: float = 0.0,
        class_weight: Tensor | None = None,
        reduction: str = "mean",
        impl: str = "auto",
    ) -> None:
        super().__init__()
        check_settings(scale, label_smoothing, reduction)
        self.register_buffer("margins", ldam_margins(class_counts, max_margin))
        self.register_buffer("class_weight", class_weight)
        self.scale = scale
        self.label_smoothing = label_smoothing
        self.reduction = reduction
        self.impl = impl

    def forward(self, logits: Tensor, target: Tensor, weight: Tensor | None = None) -> Tensor:
        by_class = self.class_weight
        losses = weighted_ldam_loss(
            logits,
            target,
            self.margins,
            weight,
            scale=self.scale,
            label_smoothing=self.label_smoothing if by_class is None else 0.0,
            reduction=self.reduction if by_class is None else "none",
            impl=self.impl,
        )
        if by_class is None:
            return losses

        check_companion("class_weight", by_class, self.margins.shape, "logits", logits)
        by_class, target = by_class.to(losses.dtype), target.long()
        counted = target != IGNORED_TARGET
        by_row = by_class.gather(0, target * counted) * counted
        losses = losses * by_row
        if self.label_smoothing > 0:
            # torch weights each class's share of the smoothing by that class, not by the row's target.
            margins = self.margins.to(losses.dtype)
            spread = -(ldam_log_probabilities(logits, target, margins, self.scale) * by_class).mean(1)
            if weight is not None:
                spread = spread * weight.reshape(-1).to(losses.dtype)
            losses = (1 - self.label_smoothing) * losses + self.label_smoothing * spread * counted
        if self.reduction == "none":
            return losses
        if self.reduction == "sum":
            return losses.sum()
        total = by_row.sum()
        return losses.sum() / torch.where(total == 0, 1.0, total)

    def extra_repr(self) -> str:
        return f"classes={len(self.margins)}, scale={self.scale}, reduction={self.reduction!r}"


class PairwiseOrderLoss(nn.Module):
    """`pairwise_order_loss` with a fixed rule for pairs."""

    def __init__(self, pairs: str = "all", *, impl: str = "auto") -> None:
        super().__init__()
        self.pairs = pairs
        self.impl = impl

    def forward(self, score: Tensor, key: Tensor, group: Tensor | None = None) -> Tensor:
        return pairwise_order_loss(score, key, group, pairs=self.pairs, impl=self.impl)

    def extra_repr(self) -> str:
        return f"pairs={self.pairs!r}"


class PriorOrderLoss(nn.Module):
    """`prior_order_loss` with fixed coefficients."""

    def __init__(self, coefficients: Sequence[float] = (1 / 3, 1 / 3, 1 / 3), *, impl: str = "auto") -> None:
        super().__init__()
        self.coefficients = tuple(coefficients)
        self.impl = impl

    def forward(self, scores: Tensor, keys: Tensor, target: Tensor) -> Tensor:
        return prior_order_loss(scores, keys, target, coefficients=self.coefficients, impl=self.impl)

    def extra_repr(self) -> str:
        return f"coefficients={self.coefficients}"
