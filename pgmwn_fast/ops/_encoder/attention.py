"""Self-attention within each sequence of a packed batch."""

from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from pgmwn_fast.ops._encoder import launchers
from pgmwn_fast.ops._encoder.dropout import Noise, draw_noise, dropped, for_kernel
from pgmwn_fast.ops.dispatch import has_cpp_layers, has_layer_kernels

_LONGEST_BIASED = 512  # tokens, which is the most that --max-tokens allows


def distances(device: torch.device) -> Tensor:
    """Returns, for each column of a distance bias, by how many places the query follows the key."""
    return torch.arange(1 - _LONGEST_BIASED, _LONGEST_BIASED, device=device)


def has_attention_kernel(like: Tensor, distance_bias: Tensor | None) -> bool:
    """Only the C++ kernel takes a distance bias."""
    return has_layer_kernels(like) if distance_bias is None else has_cpp_layers(like)


class PackedAttention:
    """Serves all layers of one pass. A sequence begins at each 0 of `positions` [bins, length], and stays in its bin.

    `max_seqlen` bounds the sequences' lengths for dropout. Without it they are read from `positions`, which on a GPU
    would wait for the device.
    """

    def __init__(
        self,
        positions: Tensor,
        dtype: torch.dtype,
        dropout: float,
        fused: bool,
        max_seqlen: int | None = None,
    ) -> None:
        self._positions, self._dtype = positions.contiguous(), dtype
        self._dropout, self._fused = dropout, fused
        self._max_seqlen = max_seqlen

    @cached_property
    def _mask(self) -> Tensor:
        """[bins, 1, length, length], to add to the scores."""
        starts = torch.arange(self._positions.shape[1], device=self._positions.device) - self._positions
        is_foreign = starts[:, None, :, None] != starts[:, None, None, :]
        return torch.zeros_like(is_foreign, dtype=self._dtype).masked_fill_(is_foreign, -torch.inf)

    def __call__(self, qkv: Tensor, heads: int, distance_bias: Tensor | None = None) -> Tensor:
        """Takes the queries, keys and values [T, 3 * D] to the attended values [T, D].

        `distance_bias` [heads, distances] is added to the scores, and gets no gradient. See `distances`.
        """
        noise = None
        if self._dropout:
            self._max_seqlen = self._max_seqlen or int(self._positions.max()) + 1
            noise = draw_noise((len(qkv), heads, self._max_seqlen), self._dropout, qkv.device)
        if not self._fused or not (distance_bias is None or has_attention_kernel(qkv, distance_bias)):
            return self._reference(qkv, heads, noise, distance_bias)
        settings = heads, *for_kernel(noise)
        options = {} if distance_bias is None else {"distance_bias": distance_bias}
        if qkv.requires_grad:
            return _FusedAttention.apply(qkv.contiguous(), self._positions, settings, options)
        return launchers(qkv, "attention").attention(qkv.contiguous(), self._positions, *settings, **options)[
            0
        ]

    def _reference(
        self, qkv: Tensor, heads: int, noise: Noise | None, distance_bias: Tensor | None
    ) -> Tensor:
        bins, length = self._positions.shape
        query, key, value = (part.transpose(1, 2) for part in qkv.view(bins, length, 3, heads, -1).unbind(2))
        mask = self._mask
        if distance_bias is not None:
            columns = self._positions[:, :, None] - self._positions[:, None, :] + _LONGEST_BIASED - 1
            mask = mask + distance_bias[:, columns].transpose(0, 1).to(mask.dtype)
        if noise is None:
            attended = F.scaled_dot_product_attention(query, key, value, mask)
        else:
            shares = (query @ key.mT * query.shape[-1] ** -0.5 + mask).softmax(-1)
            # [bins, heads, the query's position in its sequence, key]
            by_position = noise.bytes.view(bins, length, heads, -1).permute(0, 2, 3, 1)
            by_query = by_position.take_along_dim(self._positions[:, None, :, None], dim=2)
            attended = dropped(shares, noise._replace(bytes=by_query)) @ value
        return attended.transpose(1, 2).reshape(len(qkv), -1)


class _FusedAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, qkv: Tensor, positions: Tensor, settings: tuple[Any, ...], options: dict[str, Tensor]
    ) -> Tensor:
        ctx.settings, ctx.options = settings, options
        outputs, saved = launchers(qkv, "attention").attention(qkv, positions, *settings, **options)
        ctx.save_for_backward(qkv, positions, *saved)
        return outputs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        qkv, positions, *saved = ctx.saved_tensors
        launch = launchers(qkv, "attention").attention_backward
        gradient = launch(qkv, positions, *ctx.settings, upstream.contiguous(), *saved, **ctx.options)
        return gradient, None, None, None
