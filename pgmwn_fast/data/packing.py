"""Packs a batch of token sequences into one grid.

The grid's rows are called bins, as in bin packing. They are one [T, D] matrix to the linear layers and a
[bins, length] batch to attention, with no copy between the two. Unused places hold filler tokens, which belong to
the dummy sample N.
"""

from bisect import bisect_left, insort
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pgmwn_fast.data.tokens import ID_MASK, MARK_SHIFT, Tokens

Layout = Literal["padded", "binned", "varlen"]
"""A bin per sequence, for stock encoders; shared bins, for plain torch; or a single bin, for the layer kernels."""


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Starts a copy from the host. Unlike a plain `to`, it does not wait for the GPU's earlier work."""
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


class TokenBatch(NamedTuple):
    grid: Tensor
    """[3, bins, length] int64: each place's token id with its marks, its position in its sequence, and its sample."""
    samples: int
    max_seqlen: int | None = None
    """A bound on the sequences' lengths, for a step that may not read the grid."""

    @property
    def ids(self) -> Tensor:
        return self.grid[0] & ID_MASK

    @property
    def marks(self) -> Tensor:
        return self.grid[0] >> MARK_SHIFT

    def to(self, device: torch.device) -> "TokenBatch":
        return self._replace(grid=to_device(self.grid, device))


def _rounded_up(size: int, step: int) -> int:
    return -(-size // step) * step


@dataclass(frozen=True)
class Packer:
    length: int
    """The length of a shared bin. No sequence is longer."""
    layout: Layout = "binned"

    @classmethod
    def fitting(cls, texts: Sequence[Tokens], layout: Layout) -> "Packer":
        longest = max(int(tokens.lengths.max(initial=1)) for tokens in texts)
        # Attention kernels want a multiple of 16, and bins under 32 pack badly.
        return cls(max(32, _rounded_up(longest, 16)), layout)

    def binned(self) -> "Packer":
        """Returns the packer for a pass on plain torch, whose attention grows with the square of a bin."""
        return replace(self, layout="binned") if self.layout == "varlen" else self

    def _place(self, lengths: np.ndarray) -> tuple[np.ndarray, int, int]:
        """Returns each sequence's first place, the number of bins and their length."""
        if self.layout == "varlen":
            total = int(lengths.sum())
            step = 2 ** max(total.bit_length() - 5, 2)  # oneDNN compiles and keeps kernels for each size
            return np.cumsum(lengths) - lengths, 1, _rounded_up(total, step)
        if self.layout == "padded":
            longest = int(lengths.max())
            return np.arange(len(lengths)) * longest, len(lengths), longest
        # Best fit, longest sequence first.
        places = np.empty(len(lengths), dtype=np.int64)
        gaps: list[tuple[int, int]] = []  # (free places, bin), sorted
        order = np.argsort(-lengths, kind="stable")
        for sequence, size in zip(order.tolist(), lengths[order].tolist(), strict=True):
            index = bisect_left(gaps, (size, 0))
            free, number = gaps.pop(index) if index < len(gaps) else (self.length, len(gaps))
            places[sequence] = (number + 1) * self.length - free
            insort(gaps, (free - size, number))
        return places, len(gaps), self.length

    def pack(self, tokens: Tokens) -> TokenBatch:
        return self._filled(tokens, *self._place(tokens.lengths))

    def pack_for_graphs(self, batches: Sequence[Tokens]) -> list[TokenBatch]:
        """Packs all `batches` to one shape, out of so few that each can have its own CUDA graph."""
        places, bins, lengths = zip(*(self._place(tokens.lengths) for tokens in batches), strict=True)
        size = max(bins) * max(lengths)
        size = _rounded_up(size, 2 ** max(size.bit_length() - 4, 7))  # at most 8 sizes for each doubling
        shape = (1, size) if self.layout == "varlen" else (-(-size // self.length), self.length)
        return [self._filled(tokens, starts, *shape) for tokens, starts in zip(batches, places, strict=True)]

    def _filled(self, tokens: Tokens, places: np.ndarray, bins: int, length: int) -> TokenBatch:
        ids, owner, position = tokens.flatten()
        grid = np.zeros((3, bins * length), dtype=np.int64)
        grid[2] = len(tokens)
        filled = slice(len(ids)) if self.layout == "varlen" else places[owner] + position
        grid[0, filled], grid[1, filled], grid[2, filled] = ids, position, owner
        return TokenBatch(torch.from_numpy(grid.reshape(3, bins, length)), len(tokens))
