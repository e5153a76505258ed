"""Self-attention within each title of a packed batch."""

from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from pgmwn_fast.ops import extension
from pgmwn_fast.ops._encoder.dropout import Noise, draw_noise, dropped, for_kernel
from pgmwn_fast.ops.extension import DTYPE_CODES, address


class TitleAttention:
    """For all layers of one pass. A title begins at each 0 of `positions` [lines, length], and stays in its line."""

    def __init__(self, positions: Tensor, dtype: torch.dtype, dropout: float, fused: bool) -> None:
        self._positions, self._dtype, self._dropout, self._fused = (
            positions.contiguous(),
            dtype,
            dropout,
            fused,
        )

    @cached_property
    def _longest(self) -> int:
        lines, length = self._positions.shape
        return int(self._positions.max()) + 1 if lines == 1 and self._positions.is_cpu else length

    @cached_property
    def _mask(self) -> Tensor:
        """[lines, 1, length, length], to add to the scores."""
        starts = torch.arange(self._positions.shape[1], device=self._positions.device) - self._positions
        is_foreign = starts[:, None, :, None] != starts[:, None, None, :]
        return torch.zeros_like(is_foreign, dtype=self._dtype).masked_fill_(is_foreign, -torch.inf)

    def __call__(self, qkv: Tensor, heads: int) -> Tensor:
        """[T, 3 * D] -> [T, D]."""
        noise = None
        if self._dropout and qkv.is_cpu:  # on a GPU, torch's fused attention draws its own
            noise = draw_noise((len(qkv), heads, self._longest), self._dropout, qkv.device)
        if self._fused and not qkv.requires_grad:
            return _launch(qkv.contiguous(), self._positions, heads, noise, None)
        if self._fused:
            return _FusedAttention.apply(qkv.contiguous(), self._positions, heads, noise)

        lines, length = self._positions.shape
        query, key, value = (part.transpose(1, 2) for part in qkv.view(lines, length, 3, heads, -1).unbind(2))
        if noise is None:
            attended = F.scaled_dot_product_attention(query, key, value, self._mask, dropout_p=self._dropout)
        else:
            shares = (query @ key.mT * query.shape[-1] ** -0.5 + self._mask).softmax(-1)
            by_key = noise.bytes.view(lines, length, heads, -1).permute(
                0, 2, 3, 1
            )  # [lines, heads, position, key]
            by_query = by_key.take_along_dim(self._positions[:, None, :, None], dim=2)
            attended = dropped(shares, noise._replace(bytes=by_query)) @ value
        return attended.transpose(1, 2).reshape(len(qkv), -1)


def _launch(
    qkv: Tensor, positions: Tensor, heads: int, noise: Noise | None, upstream: Tensor | None
) -> Tensor:
    width = qkv.shape[1] // 3
    result = qkv.new_empty(len(qkv), width) if upstream is None else torch.empty_like(qkv)
    extension.cpu.attention(
        DTYPE_CODES[qkv.dtype],
        len(qkv),
        heads,
        width // heads,
        address(qkv),
        address(positions),
        for_kernel(noise),
        0 if noise is None else noise.bytes.shape[2],
        address(upstream),
        address(result),
        torch.get_num_threads(),
    )
    return result


class _FusedAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, positions: Tensor, heads: int, noise: Noise | None) -> Tensor:
        ctx.save_for_backward(qkv, positions)
        ctx.heads, ctx.noise = heads, noise
        return _launch(qkv, positions, heads, noise, None)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        qkv, positions = ctx.saved_tensors
        return _launch(qkv, positions, ctx.heads, ctx.noise, upstream.contiguous()), None, None, None
