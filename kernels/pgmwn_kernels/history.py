"""The kernels of `pgmwn_fast.ops._weighting.history`, which defines what they compute.

A program holds a whole row of scores, or a whole batch. All tensors are contiguous.
"""

from collections.abc import Callable, Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from pgmwn_kernels.common import launch, whole_row

_CHUNK = tl.constexpr(16)


@triton.jit
def judge_rows_kernel(
    scores: tl.tensor,
    target: tl.tensor,
    rows: tl.tensor,
    class_counts: tl.tensor,
    visits: tl.tensor,
    past_probabilities: tl.tensor,
    past_categories: tl.tensor,
    margins: tl.tensor,
    top_probabilities: tl.tensor,
    top_categories: tl.tensor,
    soft_labels: tl.tensor,
    was_visited: tl.tensor,
    categories: tl.tensor,
    SCALE: tl.constexpr,
    KEPT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    sample, category = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    at, inside = sample * categories + category, category < categories
    logits = SCALE * tl.load(scores + at, inside, -float("inf"))
    is_given = category == tl.load(target + sample)
    tl.store(
        margins + sample,
        tl.sum(tl.where(is_given, logits, 0)) - tl.max(tl.where(is_given, -float("inf"), logits)),
    )

    exponentials = tl.exp(logits - tl.max(logits))
    probabilities = exponentials / tl.sum(exponentials)
    row = tl.load(rows + sample)
    past = tl.zeros_like(probabilities)
    for rank in tl.static_range(KEPT):
        is_kept = category == tl.load(past_categories + row * KEPT + rank)
        past += tl.where(is_kept, tl.load(past_probabilities + row * KEPT + rank), 0)
    has_past = tl.load(visits + row) > 0
    probabilities = tl.where(has_past, 0.5 * (probabilities + past), probabilities)
    tl.store(was_visited + sample, has_past)

    sharpened = probabilities * probabilities / tl.load(class_counts + category, inside, 1)
    tl.store(soft_labels + at, sharpened / tl.sum(sharpened), inside)

    remaining = tl.where(inside, probabilities, -1)
    for rank in tl.static_range(KEPT):
        largest = tl.max(remaining)
        # Where the scores are NaN nothing equals the largest, and the index must still be a category.
        best = tl.min(tl.where(remaining == largest, category, categories - 1))
        tl.store(top_probabilities + sample * KEPT + rank, largest)
        tl.store(top_categories + sample * KEPT + rank, best)
        remaining = tl.where(category == best, -1, remaining)


@triton.jit(do_not_specialize=["samples"])
def record_visits_kernel(
    rows: tl.tensor,
    target: tl.tensor,
    margins: tl.tensor,
    top_probabilities: tl.tensor,
    top_categories: tl.tensor,
    visits: tl.tensor,
    margin_sums: tl.tensor,
    probabilities: tl.tensor,
    categories: tl.tensor,
    category_totals: tl.tensor,
    distances: tl.tensor,
    samples: tl.tensor,
    KEPT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    sample = tl.arange(0, BLOCK)
    inside = sample < samples
    row, label = tl.load(rows + sample, inside, 0), tl.load(target + sample, inside, 0)
    row_visits = tl.load(visits + row) + 1
    row_sum = tl.load(margin_sums + row) + tl.load(margins + sample, inside, 0)

    # Every sample works out its category's new totals, so those that share one store the same numbers.
    label_visits, label_sum = tl.load(category_totals + 2 * label), tl.load(category_totals + 2 * label + 1)
    for first in range(0, samples, _CHUNK):
        other = first + tl.arange(0, _CHUNK)
        is_same = label[:, None] == tl.load(target + other, other < samples, -1)[None, :]
        label_visits += tl.sum(is_same.to(label_visits.dtype), 1)
        label_sum += tl.sum(tl.where(is_same, tl.load(margins + other, other < samples, 0)[None, :], 0), 1)
    tl.debug_barrier()  # all threads have read the old values

    tl.store(visits + row, row_visits, inside)
    tl.store(margin_sums + row, row_sum, inside)
    tl.store(category_totals + 2 * label, label_visits, inside)
    tl.store(category_totals + 2 * label + 1, label_sum, inside)
    tl.store(
        distances + sample,
        tl.minimum(label_sum / tl.maximum(label_visits, 1), 0) - row_sum / row_visits,
        inside,
    )
    for rank in tl.static_range(KEPT):
        tl.store(
            probabilities + row * KEPT + rank,
            tl.load(top_probabilities + sample * KEPT + rank, inside),
            inside,
        )
        tl.store(
            categories + row * KEPT + rank, tl.load(top_categories + sample * KEPT + rank, inside), inside
        )


@triton.jit(do_not_specialize=["samples"])
def soft_label_loss_kernel(
    scores: tl.tensor,
    soft_labels: tl.tensor,
    class_counts: tl.tensor,
    losses: tl.tensor,
    slopes: tl.tensor,
    samples: tl.tensor,
    categories: tl.tensor,
    SCALE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, category = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    at, inside = row * categories + category, category < categories
    logits = SCALE * tl.load(scores + at, inside, -float("inf")) - 0.5 * tl.log(
        tl.load(class_counts + category, inside, 1)
    )
    logits -= tl.max(logits)
    logarithms = logits - tl.log(tl.sum(tl.exp(logits)))
    labels = tl.load(soft_labels + row % samples * categories + category, inside, 0)
    tl.store(losses + row, -tl.sum(labels * tl.where(inside, logarithms, 0)))
    tl.store(slopes + at, SCALE * (tl.exp(logarithms) * tl.sum(labels) - labels), inside)


def judge_rows(
    scores: Tensor,
    scale: float,
    target: Tensor,
    rows: Tensor,
    class_counts: Tensor,
    visits: Tensor,
    probabilities: Tensor,
    categories: Tensor,
) -> tuple[Tensor, ...]:
    (samples, width), kept = scores.shape, categories.shape[1]
    inputs = scores.contiguous(), target.contiguous(), rows.contiguous(), class_counts
    results = (
        scores.new_empty(samples),
        scores.new_empty(samples, kept),
        categories.new_empty(samples, kept),
        scores.new_empty(samples, width),
        scores.new_empty(samples, dtype=torch.bool),
    )
    launch(
        judge_rows_kernel,
        (samples,),
        *inputs,
        visits,
        probabilities,
        categories,
        *results,
        width,
        scale,
        kept,
        **whole_row(width),
    )
    return results


def record_visits(batch: Sequence[Tensor], history: Sequence[Tensor]) -> Tensor:
    """`batch` is the rows, their targets and margins, and their top probabilities and categories."""
    samples, kept = batch[-1].shape
    distances = history[0].new_empty(samples)
    tensors = *(tensor.contiguous() for tensor in batch), *history, distances
    launch(record_visits_kernel, (1,), *tensors, samples, kept, triton.next_power_of_2(samples))
    return distances


def soft_label_loss(
    scores: Tensor, scale: float, soft_labels: Tensor, class_counts: Tensor
) -> tuple[Tensor, Callable[[Tensor], list[Tensor]]]:
    scores = scores.contiguous()
    losses, slopes = scores.new_empty(len(scores)), torch.empty_like(scores)
    tensors = scores, soft_labels.contiguous(), class_counts, losses, slopes
    launch(
        soft_label_loss_kernel,
        (len(scores),),
        *tensors,
        *soft_labels.shape,
        scale,
        **whole_row(scores.shape[1]),
    )
    return losses, lambda upstream: [slopes * upstream[:, None]]
