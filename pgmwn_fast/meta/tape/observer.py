"""Fills the tape for stock modules, by watching the torch functions that they call."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import Node
from torch.overrides import TorchFunctionMode

from pgmwn_fast.meta.tape import Call, Tape, affine_rules, linear_rules, nodes_of, record, recording
from pgmwn_fast.meta.tape.rules import (
    ConvolutionRule,
    ElementRule,
    LookupRule,
    ProductRule,
    Rule,
    TransposedLinearRule,
)
from pgmwn_fast.meta.tape.silent_rows import skipping_linear

# A reader takes a function's own arguments, and returns its data input and its rules, or None to leave the
# call to the general path.
Reading = tuple[Tensor | None, Sequence[Rule]] | None
Sizes = int | Sequence[int]


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Reading:
    return (input, linear_rules(input, weight, bias)) if weight.dim() == 2 else None


def _addmm(input: Any, mat1: Any = None, mat2: Any = None, **options: Any) -> Reading:
    """GPT-2's linear layers, whose weights are [inputs, outputs]."""
    if options or mat2 is None or input.dim() != 1 or not mat2.is_leaf:
        return None
    return mat1, [TransposedLinearRule(mat2, mat1), *affine_rules(None, input, input.shape)]


def _embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Reading:
    if sparse:
        raise ValueError("sparse embedding gradients are not supported: build the layer with sparse=False")
    return None if scale_grad_by_freq else (None, [LookupRule(weight, input, padding_idx)])


def _per_channel(
    input: Tensor, gain: Tensor | None, bias: Tensor | None, factor: Callable[[], Tensor]
) -> Reading:
    return input, affine_rules(gain, bias, [input.shape[1]] + [1] * (input.dim() - 2), factor)


def _transposed_convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
    *,
    transposed: bool = True,
) -> Reading:
    rank = weight.dim() - 2

    def per_axis(sizes: Sizes) -> list[int]:
        return [sizes] * rank if isinstance(sizes, int) else list(sizes) * (rank // len(sizes))

    if isinstance(padding, str):
        reach = [step * (size - 1) for step, size in zip(per_axis(dilation), weight.shape[2:], strict=True)]
        if padding == "same" and any(total % 2 for total in reach):  # padded unevenly
            return None
        padding = [total // 2 for total in reach] if padding == "same" else 0
    if input.dim() != weight.dim():  # no batch axis
        return None
    geometry = per_axis(stride), per_axis(padding), per_axis(dilation)
    rule = ConvolutionRule(weight, input, *geometry, transposed, per_axis(output_padding), groups)
    return input, [rule, *affine_rules(None, bias, [0 if bias is None else len(bias)] + [1] * rank)]


def _convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Reading:
    return _transposed_convolution(
        input, weight, bias, stride, padding, 0, groups, dilation, transposed=False
    )


def _layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Reading:
    normalize = partial(F.layer_norm, input, normalized_shape, eps=eps)
    return input, affine_rules(weight, bias, normalized_shape, normalize)


def _rms_norm(
    input: Tensor, normalized_shape: list[int], weight: Tensor | None = None, eps: float | None = None
) -> Reading:
    normalize = partial(F.rms_norm, input, normalized_shape, eps=eps)
    return input, affine_rules(weight, None, normalized_shape, normalize)


def _group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Reading:
    return _per_channel(input, weight, bias, partial(F.group_norm, input, num_groups, eps=eps))


def _running_norm(
    function: Callable[..., Tensor],
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    momentum: float,
    eps: float,
    **mode: bool,
) -> Reading:
    """Batch and instance norm. `mode` holds their one flag: whether the input's own statistics are used."""
    statistics = (None, None) if any(mode.values()) else (running_mean, running_var)
    return _per_channel(input, weight, bias, partial(function, input, *statistics, eps=eps, **mode))


def _shared_side(first: Any, second: Any) -> tuple[Tensor, Tensor] | None:
    """(data, operand), if one of the two is trained and is broadcast over the other."""
    if not isinstance(first, Tensor) or not isinstance(second, Tensor) or first.shape == second.shape:
        return None
    data, operand = (first, second) if first.numel() > second.numel() else (second, first)
    aligned = zip(reversed(operand.shape), reversed(data.shape), strict=False)
    fits = operand.dim() <= data.dim() and all(small in (1, large) for small, large in aligned)
    return (data, operand) if operand.requires_grad and fits else None


def _add(input: Any, other: Any, **options: Any) -> Reading:
    sides = None if options else _shared_side(input, other)
    return sides and (sides[0], [ElementRule(sides[1], sides[1].shape)])


def _multiply(input: Any, other: Any, **options: Any) -> Reading:
    sides = None if options else _shared_side(input, other)
    return sides and (sides[0], [ElementRule(sides[1], sides[1].shape, sides[0].detach)])


def _expand(input: Tensor, *sizes: Any, **options: Any) -> Reading:
    return (None, [ElementRule(input, input.shape)]) if input.is_leaf else None


_READERS: dict[Callable[..., Any], Callable[..., Reading]] = {
    F.linear: _linear,
    torch.addmm: _addmm,
    F.embedding: _embedding,
    **dict.fromkeys([F.conv1d, F.conv2d, F.conv3d], _convolution),
    **dict.fromkeys([F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d], _transposed_convolution),
    F.layer_norm: _layer_norm,
    F.rms_norm: _rms_norm,
    F.group_norm: _group_norm,
    F.batch_norm: partial(_running_norm, F.batch_norm),
    F.instance_norm: partial(_running_norm, F.instance_norm),
    # Position embeddings, class tokens and hand-written gains reach the samples by broadcasting.
    **dict.fromkeys([torch.add, Tensor.add, Tensor.add_], _add),
    **dict.fromkeys([torch.mul, Tensor.mul], _multiply),
    Tensor.expand: _expand,
}
_RECURRENT = {getattr(torch, name) for name in ("lstm", "gru", "rnn_tanh", "rnn_relu")}


class SkippingRows(TorchFunctionMode):
    """Runs linear layers as `skipping_linear`."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is F.linear and not kwargs:
            return skipping_linear(*args)
        if func is torch.addmm and not kwargs and len(args) == 3 and args[0].shape == args[2].shape[1:]:
            return skipping_linear(args[1], args[2].T, args[0])
        return func(*args, **(kwargs or {}))


class Observer(TorchFunctionMode):
    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self._tape = tape
        self._versions: list[tuple[Call, Tensor, int]] = []
        self.hooked: set[Node] = set()
        """The nodes whose output was given a gradient hook."""

    def intact_calls(self) -> list[Call]:
        """Lists the calls whose rules still hold: no hook is on an operand, and no input has changed in place."""
        changed = {call for call, tensor, version in self._versions if tensor._version != version}
        return [
            call
            for call in self._tape
            if call not in changed and not any(rule.operand._backward_hooks for rule in call.rules)
        ]

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _RECURRENT:  # they take the general path, and cuDNN's have no second derivative
            with torch.backends.cudnn.flags(enabled=False):
                return func(*args, **kwargs)
        if func is Tensor.register_hook and args[0].grad_fn is not None:
            self.hooked.add(args[0].grad_fn)
        reader = _READERS.get(func)
        reading = reader(*args, **kwargs) if reader is not None and torch.is_grad_enabled() else None
        if reading is None:
            return func(*args, **kwargs)
        data, rules = reading
        sources = [] if data is None else nodes_of(data)  # before the call, which may work in place
        calls = len(self._tape)
        output = record(func(*args, **kwargs), sources, rules, rows=None)
        read = rules[0].inputs if rules and isinstance(rules[0], ProductRule) else data
        if len(self._tape) > calls and reader is not _add and read is not None:
            self._versions.append((self._tape[-1], read, read._version))
        return output


@contextmanager
def observing(tape: Tape) -> Iterator[Observer]:
    # Compiled code would hide its layers.
    with torch.compiler.set_stance("force_eager"), recording(tape), Observer(tape) as observer:
        yield observer
