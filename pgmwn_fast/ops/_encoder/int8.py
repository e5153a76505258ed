"""Linear layers in int8, for prediction on a CPU. The kernel before a product also quantises that product's input.

Each token and each output channel has a scale of its own, and the sums are exact. So a token's result does not
depend on the other tokens of its batch. All tensors are contiguous, and float32 unless they are integers.
"""

from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pgmwn_fast.ops import extension
from pgmwn_fast.ops.dispatch import has_cpp_layers
from pgmwn_fast.ops.extension import address

_SMALLEST_RANGE = 1e-30  # as in csrc/cpu/int8.cpp


def has_int8(like: Tensor) -> bool:
    """Tells whether int8 is fast for tensors like this one. Without VNNI, torch multiplies it in a slow loop."""
    has_vnni = torch.cpu.get_capabilities().get("avx512_vnni") and torch.backends.mkldnn.is_available()
    is_allowed = torch.backends.cpu.get_cpu_capability() == "AVX512"  # ATEN_CPU_CAPABILITY can forbid it
    return bool(has_vnni) and is_allowed and like.dtype == torch.float32 and has_cpp_layers(like)


class Int8Rows(NamedTuple):
    """Stands for `values * scales[:, None]`."""

    values: Tensor
    scales: Tensor

    @classmethod
    def empty(cls, rows: int, width: int) -> Self:
        values = torch.empty(rows, width, dtype=torch.int8, device="cpu")
        return cls(values, values.new_empty(rows, dtype=torch.float32))

    def for_kernel(self) -> Any:
        return extension.cpu.Int8Rows(*map(address, self))


class Int8Product(NamedTuple):
    """Stands for `sums * row_scales[:, None] * column_scales + bias`, with int32 sums."""

    sums: Tensor
    row_scales: Tensor
    column_scales: Tensor
    bias: Tensor

    def for_kernel(self) -> Any:
        return extension.cpu.Int8Product(*map(address, self))


class Int8Linear(NamedTuple):
    weight: Int8Rows
    bias: Tensor

    @classmethod
    def of(cls, weight: Tensor, bias: Tensor) -> Self:
        return cls(quantize(weight.detach().contiguous()), bias.detach())

    def __call__(self, inputs: Int8Rows) -> Int8Product:
        sums = torch._int_mm(inputs.values, self.weight.values.T)
        return Int8Product(sums, inputs.scales, self.weight.scales, self.bias)


def quantize(inputs: Tensor, fused: bool = True) -> Int8Rows:
    """Rounds each row to whole numbers, scaled so that its largest magnitude is 127."""
    if not fused:
        scales = inputs.abs().amax(1).clamp_min(_SMALLEST_RANGE) / 127
        return Int8Rows((inputs / scales[:, None]).round().to(torch.int8), scales)
    result = Int8Rows.empty(*inputs.shape)
    extension.cpu.quantize(*inputs.shape, address(inputs), result.for_kernel(), torch.get_num_threads())
    return result


def dequantize(product: Int8Product, fused: bool = True) -> Tensor:
    if not fused:
        return product.sums * (product.row_scales[:, None] * product.column_scales) + product.bias
    outputs = torch.empty_like(product.sums, dtype=torch.float32)
    extension.cpu.dequantize(*outputs.shape, product.for_kernel(), address(outputs), torch.get_num_threads())
    return outputs


def gelu_quantize(product: Int8Product, fused: bool = True) -> Int8Rows:
    if not fused:
        return quantize(F.gelu(dequantize(product, fused)), fused)
    shape = product.sums.shape
    result = Int8Rows.empty(*shape)
    extension.cpu.gelu_quantize(*shape, product.for_kernel(), result.for_kernel(), torch.get_num_threads())
    return result


def add_norm_quantize(
    product: Int8Product, residual: Tensor, norm: nn.LayerNorm, fused: bool = True
) -> tuple[Tensor, Int8Rows]:
    """Returns `norm(residual + product)`, and the same quantised."""
    if not fused:
        outputs = norm(residual + dequantize(product, fused))
        return outputs, quantize(outputs, fused)
    outputs, result = torch.empty_like(residual), Int8Rows.empty(*residual.shape)
    extension.cpu.add_norm_quantize(
        *residual.shape,
        product.for_kernel(),
        *map(address, (residual, norm.weight, norm.bias)),
        norm.eps,
        address(outputs),
        result.for_kernel(),
        torch.get_num_threads(),
    )
    return outputs, result
