"""Compares a batch's scores with its rows' earlier visits, and records the new visit."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pgmwn_fast.ops._weighting import MAX_BLOCK
from pgmwn_fast.ops.extension import triton_kernels
from pgmwn_fast.ops.launching import differentiable

_MAX_RECORDED_ROWS = 1024  # one program compares every row of the batch with every other


class History(NamedTuple):
    """What is known of n training rows from the steps that have visited them."""

    visits: Tensor
    margin_sums: Tensor
    probabilities: Tensor
    """[n, kept] of the row's likeliest categories, averaged with the factor 0.5 per visit."""
    categories: Tensor
    category_totals: Tensor
    """[C, 2] the visits to each category's rows, and the sum of their margins."""


class Judgement(NamedTuple):
    """What one visit finds out about N rows."""

    margins: Tensor
    top_probabilities: Tensor
    """[N, kept] the largest probabilities, after blending with the past."""
    top_categories: Tensor
    soft_labels: Tensor
    """[N, C] those probabilities, sharpened."""
    was_visited: Tensor


def label_margins(logits: Tensor, target: Tensor) -> Tensor:
    """Returns [N]: the given label's logit less the best other one."""
    given = logits.gather(1, target[:, None])
    return given.squeeze(1) - logits.scatter(1, target[:, None], -torch.inf).amax(1)


def blended_probabilities(history: History, rows: Tensor, probabilities: Tensor) -> Tensor:
    """Averages `probabilities` [N, C] with those of the rows' past, where they have one."""
    past = torch.zeros_like(probabilities).scatter_add_(
        1, history.categories[rows], history.probabilities[rows]
    )
    return probabilities.lerp(past, 0.5 * (history.visits[rows][:, None] > 0).to(past.dtype))


def margin_distances(history: History, mean_margins: Tensor, target: Tensor) -> Tensor:
    """Returns minus the margin, forgiven by as much as the category's rows fall short on average.

    Otherwise every row of a category that is hard, or not yet learned, would look wrong and be relabelled.
    """
    visits, margin_sum = history.category_totals[target].unbind(1)
    return (margin_sum / visits.clamp_min(1)).clamp_max(0) - mean_margins


def judge_rows(
    history: History,
    rows: Tensor,
    target: Tensor,
    scores: Tensor,
    scale: float,
    class_counts: Tensor,
    fused: bool,
) -> Judgement:
    """Judges `rows` by their logits, which are `scale` times `scores` [N, C]. It leaves `history` as it is."""
    if fused and scores.shape[1] <= MAX_BLOCK:
        past = history.visits, history.probabilities, history.categories
        return Judgement(
            *triton_kernels("history").judge_rows(scores, scale, target, rows, class_counts, *past)
        )
    logits = scale * scores
    probabilities = blended_probabilities(history, rows, logits.softmax(1))
    top_probabilities, top_categories = probabilities.topk(history.categories.shape[1])
    # Both soft labels and their loss discount large categories, or they would drain the small ones.
    soft_labels = F.normalize(probabilities.square() / class_counts, p=1)
    return Judgement(
        label_margins(logits, target),
        top_probabilities,
        top_categories,
        soft_labels,
        history.visits[rows] > 0,
    )


def record_visits(
    history: History, rows: Tensor, target: Tensor, margins: Tensor, top: tuple[Tensor, Tensor], fused: bool
) -> Tensor:
    """Adds a visit to each of `rows`, of which none comes twice, and returns their new `margin_distances`."""
    if fused and len(rows) <= _MAX_RECORDED_ROWS:
        return triton_kernels("history").record_visits((rows, target, margins, *top), history)
    history.probabilities[rows], history.categories[rows] = top
    history.margin_sums[rows] += margins
    history.visits[rows] += 1
    history.category_totals.index_add_(0, target, torch.stack([torch.ones_like(margins), margins], dim=1))
    return margin_distances(history, history.margin_sums[rows] / history.visits[rows], target)


def soft_label_loss(
    scores: Tensor, scale: float, soft_labels: Tensor, class_counts: Tensor, fused: bool
) -> Tensor:
    """Returns the cross-entropy [K * N] of K copies of a batch, `scores` [K * N, C], against `soft_labels` [N, C]."""

    def reference(scores: Tensor) -> Tensor:
        logits = scale * scores.unflatten(0, (-1, len(soft_labels))) - 0.5 * class_counts.log()
        return -(soft_labels * logits.log_softmax(2)).sum(2).flatten()

    def kernel(scores: Tensor) -> Any:
        return triton_kernels("history").soft_label_loss(scores, scale, soft_labels, class_counts)

    return (
        differentiable(kernel, reference, scores)
        if fused and scores.shape[1] <= MAX_BLOCK
        else reference(scores)
    )
