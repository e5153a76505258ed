"""Multiplies matrices by the fastest library at hand. No function here is differentiable."""

import torch
import torch.nn.functional as F
from torch import Tensor

from pgmwn_fast.ops import extension
from pgmwn_fast.ops._encoder.int8 import MAX_DEPTH, int8_product
from pgmwn_fast.ops.dispatch import has_cpp_layers
from pgmwn_fast.ops.extension import address

_HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.mkl.is_available()
_ONEDNN_DTYPES = {torch.float32} if _HAS_ONEDNN else set()
if _HAS_ONEDNN and torch.ops.mkldnn._is_mkldnn_bf16_supported():
    _ONEDNN_DTYPES.add(torch.bfloat16)
# torch sends float32 to MKL, which leaves AVX-512 unused on other makers' processors. With AVX2 alone it is the faster.
_MKL_IS_FAST = (
    "Intel" in torch.cpu.get_capabilities().get("cpu_name", "")
    or torch.backends.cpu.get_cpu_capability() == "AVX2"
)
_WORTH_ONEDNN = 1e6  # multiplications
_FEW_ROWS = 64


def _onednn_can_take(tensor: Tensor) -> bool:
    return tensor.dtype in _ONEDNN_DTYPES and has_cpp_layers(tensor)


def _prefers_onednn(left: Tensor, right: Tensor) -> bool:
    # For bfloat16 torch uses oneDNN itself; the direct call adds the bias for free, but copies a transpose.
    is_faster = not _MKL_IS_FAST if left.dtype == torch.float32 else left.is_contiguous()
    return is_faster and left.numel() * len(right) > _WORTH_ONEDNN and _onednn_can_take(left)


def product(left: Tensor, right: Tensor, bias: Tensor | None = None, int8: bool = False) -> Tensor:
    """Returns left [..., K] @ right [N, K].T + bias, in the dtype of `left`. `right` may come from `prepared`.

    `int8` rounds both factors to 8 bits. It is for matrices of which `has_int8` holds.
    """
    if int8 and left.shape[1] <= MAX_DEPTH:
        return int8_product(left, right, bias)
    right = right if right.is_mkldnn else right.to(left.dtype)
    if right.is_mkldnn or _prefers_onednn(left, right):
        return torch.ops.mkldnn._linear_pointwise.default(left, right, bias, "none", [], "")
    return F.linear(left, right, None if bias is None else bias.to(left.dtype))


def write_product(left: Tensor, right: Tensor, out: Tensor, add: bool, int8: bool = False) -> None:
    """Puts left @ right.T into `out`, or adds it."""
    if int8 and not add and left.shape[1] <= MAX_DEPTH:
        int8_product(left, right, out=out)
    elif out.dtype == left.dtype and not (int8 or _prefers_onednn(left, right)):
        out.addmm_(left, right.T, beta=int(add))
    else:
        (out.add_ if add else out.copy_)(product(left, right, int8=int8))


def write_batched_product(left: Tensor, right: Tensor, out: Tensor) -> None:
    """Puts left [L, M, K] @ right [L, K, N] into `out`. On a GPU, that may be float32 for 16-bit factors."""
    if out.dtype == left.dtype:
        torch.bmm(left, right, out=out)
    else:
        torch.bmm(left, right, out.dtype, out=out)


def prepared(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Copies `weight` for many products, in the layout that each of them would otherwise make anew."""
    weight = weight.detach().to(dtype)
    return torch.ops.mkldnn._reorder_linear_weight(weight, 1024) if _onednn_can_take(weight) else weight


def has_few_rows(left: Tensor) -> bool:
    """Tells whether `few_rows_product` takes `left` [T, K] and is the faster. It needs vectors of 256 bits or more."""
    is_small = left.shape[0] <= _FEW_ROWS and left.dtype == torch.float32
    return is_small and has_cpp_layers(left) and extension.cpu.panel_width() >= 16


def in_panels(weight: Tensor) -> Tensor:
    """Copies `weight` into the layout that `few_rows_product` reads."""
    width = extension.cpu.panel_width()
    return (
        F.pad(weight.detach().float(), (0, 0, 0, -len(weight) % width))
        .unflatten(0, (-1, width))
        .mT.contiguous()
    )


def few_rows_product(left: Tensor, panels: Tensor, bias: Tensor) -> Tensor:
    """Computes `product` by a C++ kernel, which fetches the next weights while it multiplies."""
    (count, depth, width), left, columns = panels.shape, left.contiguous(), bias.shape[0]
    if left.shape[1] != depth or bias.dtype != torch.float32:
        raise TypeError(
            f"no kernel takes {list(left.shape)} to {list(panels.shape)} with a bias of {bias.dtype}"
        )
    outputs, is_whole = left.new_empty(left.shape[0], count * width), columns == count * width
    bias = bias.contiguous() if is_whole else F.pad(bias, (0, count * width - columns))
    extension.cpu.few_rows_product(
        left.shape[0], count, depth, *map(address, (left, panels, bias, outputs)), torch.get_num_threads()
    )
    return outputs if is_whole else outputs[:, :columns].contiguous()
