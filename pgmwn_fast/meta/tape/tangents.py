"""Exact rules for how an output moves with its inputs, for nodes whose second derivative in torch is slow or missing.

The general path differentiates a backward pass by its seeds alone. torch's formulas also work out the derivatives by
the saved inputs and weights, which for BatchNorm and convolutions take several times as long as what is needed.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Tangents = Sequence[Tensor | None]
"""Of a node's inputs, such as the data, the weight and the bias. Those that do not move are None."""


def _total(terms: Sequence[Tensor | None]) -> Tensor:
    total, *others = (term for term in terms if term is not None)
    for term in others:
        total = total.add_(term)
    return total


def _convolution(node: Any, tangents: Tangents) -> Tensor:
    of_input, of_weight, of_bias = tangents
    names = "stride", "padding", "dilation", "transposed", "output_padding", "groups"
    geometry = [getattr(node, f"_saved_{name}") for name in names]
    inputs, weight = node._saved_input, node._saved_weight
    if of_weight is None and of_bias is not None:
        of_weight = torch.zeros_like(weight)
    return _total(
        [
            None if of_weight is None else torch.convolution(inputs, of_weight, of_bias, *geometry),
            None if of_input is None else torch.convolution(of_input, weight, None, *geometry),
        ]
    )


def _batch_norm(node: Any, tangents: Tangents) -> Tensor:
    """Normalising has a symmetric Jacobian, so its backward kernel also carries a tangent forward.

    That covers how the samples of a batch move each other through its mean and variance.
    """
    of_input, of_gain, of_bias = tangents
    inputs, is_training, eps = node._saved_input, node._saved_training, node._saved_eps
    running = node._saved_running_mean, node._saved_running_var
    mean, inverse_deviation = of_batch = node._saved_result1, node._saved_result2
    if not is_training:
        mean, inverse_deviation = running[0], (running[1] + eps).rsqrt()
    if of_input is None:
        moved = torch.zeros_like(inputs)
    else:
        arguments = node._saved_weight, *running, *of_batch, is_training, eps, [True, False, False]
        moved = torch.ops.aten.native_batch_norm_backward(of_input, inputs, *arguments)[0]
    slope = torch.zeros_like(mean) if of_gain is None else of_gain * inverse_deviation
    shift = -slope * mean if of_bias is None else of_bias - slope * mean
    per_channel = -1, *[1] * (inputs.dim() - 2)
    return moved.addcmul_(inputs, slope.view(per_channel)).add_(shift.view(per_channel))


def _embedding_bag(node: Any, tangents: Tangents) -> Tensor:
    """torch has no second derivative of it at all. Its inputs are the table and the weights of the entries."""
    of_table, of_weights = tangents
    mode, offsets = ("sum", "mean", "max")[node._saved_mode], node._saved_offsets
    bags = node._input_metadata[0].shape[0]
    if mode == "max":
        assert of_table is not None
        return of_table.gather(0, node._saved_result3.long().clamp_min(0)) * (
            node._saved_result2[:bags, None] > 0
        )
    padding = node._saved_padding_idx
    options = {
        "mode": mode,
        "include_last_offset": len(offsets) > bags,
        "padding_idx": padding if 0 <= padding < 2**63 else None,
    }

    def bag(table: Tensor, weights: Tensor | None) -> Tensor:
        return F.embedding_bag(node._saved_indices, table, offsets, per_sample_weights=weights, **options)

    return _total(
        [
            None if of_table is None else bag(of_table, node._saved_per_sample_weights),
            None if of_weights is None else bag(node._saved_weight, of_weights),
        ]
    )


RULES: dict[str, Callable[[Any, Tangents], Tensor]] = {
    "Convolution": _convolution,
    "EmbeddingBag": _embedding_bag,
    "NativeBatchNorm": _batch_norm,
    "CudnnBatchNorm": _batch_norm,
}


class WithRule(torch.autograd.Function):
    """Hands on the gradients that a node has made from `seed`. Their derivative by the seed is the node's `rule`."""

    @staticmethod
    def forward(ctx: Any, seed: Tensor, rule: Callable[[Tangents], Tensor], gradients: Tangents) -> Any:
        ctx.rule = rule
        ctx.set_materialize_grads(False)
        return tuple(None if gradient is None else gradient.detach() for gradient in gradients)

    @staticmethod
    def backward(ctx: Any, *tangents: Tensor | None) -> Any:
        is_still = all(tangent is None for tangent in tangents)
        return None if is_still else ctx.rule(tangents), None, None
