"""Losses that ask scores to fall as keys rise."""

from collections.abc import Sequence

from torch import Tensor

from pgmwn_fast.ops.checks import as_indices, cast, check_companion, compute_dtype
from pgmwn_fast.ops.dispatch import ORDER, choose
from pgmwn_fast.ops.order import fused, reference
from pgmwn_fast.ops.order.reference import ACROSS_GROUPS, ALL_PAIRS, WITHIN_GROUPS

_PAIR_RULES = {"all": ALL_PAIRS, "within": WITHIN_GROUPS, "across": ACROSS_GROUPS}

# Frequency, item distance, neighbour distance.
_PRIOR_PAIRS = (ACROSS_GROUPS, WITHIN_GROUPS, ACROSS_GROUPS)


def pairwise_order_loss(
    score: Tensor, key: Tensor, group: Tensor | None = None, *, pairs: str = "all", impl: str = "auto"
) -> Tensor:
    """The mean of `softplus(score[i] - score[j])` over allowed pairs with `key[i] > key[j]`; 0 without any.

    Args:
        score: [N], differentiable.
        key: [N] of any real dtype. Tied keys form no pair, and a row whose key is NaN is in none.
        group: [N] integers; needed unless `pairs` is "all".
        pairs: "all", "within" groups or "across" groups.
        impl: "auto", "torch", "cpp" or "triton".
    """
    if pairs not in _PAIR_RULES:
        raise ValueError(f"pairs must be 'all', 'within' or 'across', got {pairs!r}")
    if score.ndim != 1:
        raise ValueError(f"score must have shape [N], got {list(score.shape)}")
    check_companion("key", key, score.shape, "score", score)
    if group is not None:
        check_companion("group", group, score.shape, "score", score)
        group = as_indices("group", group)
    elif pairs != "all":
        raise ValueError(f"pairs={pairs!r} needs a group")
    return _order_loss(score[None], key[None], group, (_PAIR_RULES[pairs],), (1.0,), impl)


def prior_order_loss(
    scores: Tensor,
    keys: Tensor,
    target: Tensor,
    *,
    coefficients: Sequence[float] = (1 / 3, 1 / 3, 1 / 3),
    impl: str = "auto",
) -> Tensor:
    """The weighted sum of three `pairwise_order_loss` terms, in one pass.

    Args:
        scores: [3, N] for category frequency, item distance and neighbour distance; differentiable.
        keys: [3, N] in the same order.
        target: [N] categories. Item distance is compared within a category, the other two across them.
        coefficients: three numbers.
        impl: "auto", "torch", "cpp" or "triton".
    """
    if scores.ndim != 2 or scores.shape[0] != 3:
        raise ValueError(f"scores must have shape [3, N], got {list(scores.shape)}")
    check_companion("keys", keys, scores.shape, "scores", scores)
    check_companion("target", target, (scores.shape[1],), "scores", scores)
    if len(coefficients) != 3:
        raise ValueError(f"coefficients must hold 3 numbers, got {len(coefficients)}")
    return _order_loss(scores, keys, as_indices("target", target), _PRIOR_PAIRS, coefficients, impl)


def _order_loss(
    scores: Tensor,
    keys: Tensor,
    group: Tensor | None,
    pairs: Sequence[int],
    coefficients: Sequence[float],
    impl: str,
) -> Tensor:
    scores = cast(scores, compute_dtype("scores", scores))
    kernel = choose(ORDER, impl, scores, keys, group)
    if kernel == "torch":
        return reference.order_loss(scores, keys, group, pairs, coefficients)
    return fused.order_loss(scores, keys, group, pairs, coefficients, kernel)
