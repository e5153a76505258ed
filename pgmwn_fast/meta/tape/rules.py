"""How a layer's output depends on one operand (a weight, a gain or a bias).

Every taped layer is linear in each operand. So its input x and its output gradient d give any weighted
gradient, and any sample's dot product with a direction, without another pass through the model.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from pgmwn_fast.meta.tape.rows import Rows
from pgmwn_fast.ops._encoder.products import product, write_product

_INT8_SPEEDUP = 2


class Factored(NamedTuple):
    """The gradient of a linear layer's weight, gradients.T @ inputs, left unmultiplied."""

    gradients: Tensor
    inputs: Tensor


@dataclass(eq=False)
class Rule(ABC):
    operand: Tensor

    @abstractmethod
    def allows(self, axis: int, rank: int) -> bool:
        """Whether samples may lie along `axis` of an output with `rank` axes."""


@dataclass(eq=False)
class ElementRule(Rule):
    """output += operand.view(shape) * factor(). The operand is small, so per-sample gradients are formed."""

    shape: Sequence[int]
    factor: Callable[[], Tensor] | None = None

    def _aligned_shape(self, rank: int) -> list[int]:
        return [1] * (rank - len(self.shape)) + list(self.shape)

    def allows(self, axis: int, rank: int) -> bool:
        return self._aligned_shape(rank)[axis] == 1

    def sample_gradients(self, gradients: Sequence[Tensor], rows: Rows) -> list[Tensor]:
        """Per loss term, [N, operand.numel()]."""
        if self.factor is not None:
            factor = self.factor()
            gradients = [gradient * factor for gradient in gradients]
        shape = self._aligned_shape(gradients[0].dim())
        shape[rows.axis] = size = gradients[0].shape[rows.axis]
        return [
            rows.collect(gradient.sum_to_size(shape).movedim(rows.axis, 0).reshape(size, -1))
            for gradient in gradients
        ]


@dataclass(eq=False)
class ProductRule(Rule):
    """The operand is too large to copy per sample, so the gradient stays factored into x and d."""

    inputs: Tensor

    def allows(self, axis: int, rank: int) -> bool:
        return axis < rank - 1

    @abstractmethod
    def add_gradient(self, gradient: Tensor, scale: Tensor | None, out: Tensor) -> None:
        """Adds to `out` the operand's gradient for the output gradient `gradient * scale`."""

    def set_gradient(self, gradient: Tensor, scale: Tensor | None, out: Tensor) -> None:
        self.add_gradient(gradient, scale, out.zero_())

    @abstractmethod
    def tangent(self, direction: Tensor, dtype: torch.dtype) -> Tensor:
        """The change in the output when the operand moves by `direction`, as a new tensor."""


def _scaled(tensor: Tensor, scale: Tensor | None) -> Tensor:
    return tensor if scale is None else tensor * scale


def _factors(inputs: Tensor, gradient: Tensor, scale: Tensor | None) -> tuple[Tensor, Tensor]:
    """Returns [outputs, rows] and [inputs, rows], whose product is the gradient of a linear layer's weight."""
    inputs = inputs.to(gradient.dtype)
    if inputs.shape[-1] < gradient.shape[-1]:  # either factor can carry the scale: take the narrower
        inputs = _scaled(inputs, scale)
    else:
        gradient = _scaled(gradient, scale)
    return gradient.flatten(0, -2).T, inputs.flatten(0, -2).T


@dataclass(eq=False)
class LinearRule(ProductRule):
    int8: bool = False

    def add_gradient(self, gradient: Tensor, scale: Tensor | None, out: Tensor) -> None:
        write_product(*_factors(self.inputs, gradient, scale), out, add=True, int8=self.int8)

    def set_gradient(self, gradient: Tensor, scale: Tensor | None, out: Tensor) -> None:
        write_product(*_factors(self.inputs, gradient, scale), out, add=False, int8=self.int8)

    def tangent(self, direction: Tensor, dtype: torch.dtype) -> Tensor:
        return product(self.inputs.to(dtype), direction, int8=self.int8)

    def factored_tangent(self, direction: Factored, dtype: torch.dtype) -> Tensor:
        return product(product(self.inputs.to(dtype), direction.inputs), direction.gradients.T)

    def saving_by_factors(self) -> int:
        """Multiplications saved by `factored_tangent` over forming the direction, for a batch like this one."""
        outputs, inputs = self.operand.shape
        rows = self.inputs.numel() // inputs
        relative_cost = _INT8_SPEEDUP if self.int8 else 1  # the factors are multiplied in floating point
        return rows * (2 * outputs * inputs - relative_cost * rows * (outputs + inputs))


@dataclass(eq=False)
class TransposedLinearRule(ProductRule):
    """output = inputs @ operand."""

    def add_gradient(self, gradient: Tensor, scale: Tensor | None, out: Tensor) -> None:
        write_product(*_factors(self.inputs, gradient, scale)[::-1], out, add=True)

    def set_gradient(self, gradient: Tensor, scale: Tensor | None, out: Tensor) -> None:
        write_product(*_factors(self.inputs, gradient, scale)[::-1], out, add=False)

    def tangent(self, direction: Tensor, dtype: torch.dtype) -> Tensor:
        return product(self.inputs.to(dtype), direction.T)


@dataclass(eq=False)
class LookupRule(ProductRule):
    padding_index: int | None = None

    def _without_padding(self, values: Tensor) -> Tensor:
        if self.padding_index is None:
            return values
        return values * (self.inputs != self.padding_index % len(self.operand)).unsqueeze(-1)

    def add_gradient(self, gradient: Tensor, scale: Tensor | None, out: Tensor) -> None:
        gradient = self._without_padding(_scaled(gradient, scale))
        out.index_add_(0, self.inputs.flatten(), gradient.flatten(0, -2).to(out.dtype))

    def tangent(self, direction: Tensor, dtype: torch.dtype) -> Tensor:
        return self._without_padding(torch.nn.functional.embedding(self.inputs, direction).to(dtype))


@dataclass(eq=False)
class ConvolutionRule(ProductRule):
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    transposed: bool
    output_padding: list[int]
    groups: int

    def _geometry(self) -> tuple[list[int], list[int], list[int], bool, list[int], int]:
        return self.stride, self.padding, self.dilation, self.transposed, self.output_padding, self.groups

    def allows(self, axis: int, rank: int) -> bool:
        return axis == 0

    def add_gradient(self, gradient: Tensor, scale: Tensor | None, out: Tensor) -> None:
        inputs, weight = self.inputs.to(gradient.dtype), self.operand.to(gradient.dtype)
        if inputs.numel() < gradient.numel():
            inputs = _scaled(inputs, scale)
        else:
            gradient = _scaled(gradient, scale)
        wanted = [False, True, False]  # input, weight, bias
        out.add_(
            torch.ops.aten.convolution_backward(gradient, inputs, weight, None, *self._geometry(), wanted)[1]
        )

    def tangent(self, direction: Tensor, dtype: torch.dtype) -> Tensor:
        return torch.convolution(self.inputs.to(dtype), direction.to(dtype), None, *self._geometry())
