"""Knows, for the common autograd nodes, which axis of each input runs beside an axis of the output.

"Beside" means that index i along the output's axis depends only on index i along the input's. This table is only for
speed: `ownership` finds the same by experiment for any node that it lacks.
"""

import re
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from torch.autograd.graph import Node


def _kinds(names: str) -> frozenset[str]:
    return frozenset(names.split())


RESHAPES = _kinds("View UnsafeView ReshapeAlias Squeeze Unsqueeze Alias Clone ToCopy")
_ELEMENTWISE = _kinds(
    """Add Sub Rsub Mul Div Neg Pow Exp Log Log1P Sqrt Rsqrt Reciprocal Abs Erf Sin Cos Addcmul Lerp Maximum Minimum
    Clamp ClampMin ClampMax Where MaskedFill Expand NativeDropout Tanh Sigmoid LogSigmoid Relu LeakyRelu Elu Gelu Silu
    Mish Softplus Hardtanh Hardswish Hardsigmoid Threshold"""
)
_ALONG_ONE_AXIS = _kinds("Softmax LogSoftmax SafeSoftmax Cumsum Slice Split SplitWithSizes Cat")
_REDUCTIONS = _kinds("Sum Mean Amax Amin Logsumexp LinalgVectorNorm")
_BATCH_FIRST = _kinds(
    """Convolution NativeGroupNorm MaxPool2DWithIndices AvgPool2D AdaptiveAvgPool2D AdaptiveMaxPool2D UpsampleNearest2D
    UpsampleBilinear2D NllLoss NllLoss2D"""
)
SKIPPING_LINEAR = "custom SkippingLinear"
_PRODUCTS = _kinds("Mm Bmm Addmm Baddbmm")


def kind_of(node: Node) -> str:
    """Returns "Relu" for torch's `ReluBackward0`. A custom function never gets a built-in kind."""
    return _kind(type(node))


@cache
def _kind(node_type: type) -> str:
    name = re.sub(r"Backward\d*$", "", node_type.__name__)
    return f"custom {name}" if hasattr(node_type, "apply") else name


def _axis(saved: int, rank: int) -> int:
    """A node reports a negative axis as an unsigned number."""
    return (saved - 2**64 if saved >= 2**63 else saved) % rank


def input_axes(
    node: Any, kind: str, axis: int, rank: int, shapes: Mapping[int, Sequence[int]]
) -> dict[int, int] | None:
    """Maps the place of each input to its axis beside `axis`, or returns None if this table cannot tell.

    An input that is left out has no such axis. The caller checks that the two axes have the same size.
    """
    broadcast = {place: axis - rank + len(shape) for place, shape in shapes.items()}
    if kind in _ELEMENTWISE:
        return broadcast
    if kind in _PRODUCTS:
        left = int(kind in ("Addmm", "Baddbmm"))  # the addend comes first
        unlike = {rank - 2: left + 1, rank - 1: left}.get(
            axis
        )  # rows are the left factor's, and columns the right's
        return {place: beside for place, beside in broadcast.items() if place != unlike}
    if kind in _ALONG_ONE_AXIS:
        return None if axis == _axis(node._saved_dim, rank) else broadcast
    if kind in _BATCH_FIRST and axis == 0:
        return {0: 0}
    if kind.startswith("ScaledDotProduct") and axis == 0:
        return broadcast
    if kind in ("NativeBatchNorm", "CudnnBatchNorm"):
        return {0: axis} if axis == 1 or not node._saved_training else {}
    if kind == "NativeLayerNorm":
        return {0: axis} if axis < rank - len(node._saved_normalized_shape) else {}
    if kind == SKIPPING_LINEAR:
        return {0: axis} if axis < rank - 1 else {}
    if kind == "T":
        return {0: rank - 1 - axis}
    if kind == "Transpose":
        first, second = _axis(node._saved_dim0, rank), _axis(node._saved_dim1, rank)
        return {0: {first: second, second: first}.get(axis, axis)}
    if kind == "Permute":
        return {0: _axis(node._saved_dims[axis], rank)}
    if kind in ("Select", "Unbind"):
        return {0: axis + (axis >= _axis(node._saved_dim, rank + 1))}
    if kind in _REDUCTIONS and getattr(node, "_saved_dim", None):
        input_rank = len(shapes[0])
        reduced = {_axis(saved, input_rank) for saved in node._saved_dim}
        return {0: axis if input_rank == rank else [a for a in range(input_rank) if a not in reduced][axis]}
    return None
