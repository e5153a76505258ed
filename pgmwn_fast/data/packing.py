"""Lays a batch of titles into lines of equal length, several to a line.

The lines are one [T, D] matrix to the linear layers and a [lines, length] batch to attention, with no copy
between the two. Unused places hold filler tokens, which belong to the dummy sample N.
"""

from bisect import bisect_left, insort
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pgmwn_fast.data.tokens import ID_MASK, MARK_SHIFT, Tokens

MAX_LINE_COUNTS = 8

Layout = Literal["padded", "lines", "flat"]
"""A line per title, for stock encoders; shared lines, for CUDA graphs; or a single line, for the CPU kernels."""


class TokenBatch(NamedTuple):
    grid: Tensor
    """[3, lines, length] int64: each place's token id with its marks, its position in its title, and its sample."""
    samples: int

    @property
    def ids(self) -> Tensor:
        return self.grid[0] & ID_MASK

    @property
    def marks(self) -> Tensor:
        return self.grid[0] >> MARK_SHIFT

    def to(self, device: torch.device) -> "TokenBatch":
        return TokenBatch(self.grid.to(device), self.samples)


@dataclass(frozen=True)
class Packer:
    length: int
    """Of a line. No title is longer."""
    layout: Layout = "lines"

    @classmethod
    def fitting(cls, texts: Sequence[Tokens], layout: Layout) -> "Packer":
        longest = max(int(tokens.lengths.max(initial=1)) for tokens in texts)
        # Attention kernels want a multiple of 16, and lines under 32 pack badly.
        return cls(max(32, -(-longest // 16) * 16), layout)

    @property
    def share_lines(self) -> bool:
        return self.layout == "lines"

    def in_lines(self) -> "Packer":
        """For a pass on plain torch, whose attention grows with the square of a line."""
        return replace(self, layout="lines") if self.layout == "flat" else self

    def _place(self, lengths: np.ndarray) -> tuple[np.ndarray, int, int]:
        """Each title's first place, the number of lines and their length."""
        if self.layout == "flat":
            total = int(lengths.sum())
            step = 2 ** max(total.bit_length() - 5, 2)  # oneDNN compiles and keeps kernels for each size
            return np.cumsum(lengths) - lengths, 1, -(-total // step) * step
        if self.layout == "padded":
            longest = int(lengths.max())
            return np.arange(len(lengths)) * longest, len(lengths), longest
        # Best fit, longest title first.
        places = np.empty(len(lengths), dtype=np.int64)
        gaps: list[tuple[int, int]] = []  # (free places, line), sorted
        order = np.argsort(-lengths, kind="stable")
        for title, size in zip(order.tolist(), lengths[order].tolist(), strict=True):
            index = bisect_left(gaps, (size, 0))
            free, line = gaps.pop(index) if index < len(gaps) else (self.length, len(gaps))
            places[title] = (line + 1) * self.length - free
            insort(gaps, (free - size, line))
        return places, len(gaps), self.length

    def pack(self, tokens: Tokens) -> TokenBatch:
        places, lines, length = self._place(tokens.lengths)
        ids, owner, position = tokens.flatten()
        grid = _filler(lines, length, len(tokens))
        grid.reshape(3, -1)[:, places[owner] + position] = ids, position, owner
        return TokenBatch(torch.from_numpy(grid), len(tokens))

    def line_counts(self, tokens: Tokens, samples: int) -> list[int]:
        """At most `MAX_LINE_COUNTS` sizes, so that any batch fits one and a usual batch wastes little."""
        generator = np.random.default_rng(0)
        needed = [self._place(generator.choice(tokens.lengths, samples))[1] for _ in range(128)]
        usual = np.quantile(needed, np.linspace(0.3, 1, MAX_LINE_COUNTS - 2), method="higher").tolist()
        return sorted({*usual, min(samples, usual[-1] * 3 // 2), samples})


def _filler(lines: int, length: int, samples: int) -> np.ndarray:
    grid = np.zeros((3, lines, length), dtype=np.int64)
    grid[2] = samples
    return grid


def to_common_size(batches: Sequence[TokenBatch], line_counts: Sequence[int]) -> list[TokenBatch]:
    """Adds filler lines up to the first of `line_counts` that holds each of the batches."""
    lines = line_counts[bisect_left(line_counts, max(batch.grid.shape[1] for batch in batches))]
    grown = []
    for grid, samples in batches:
        filler = _filler(lines - grid.shape[1], grid.shape[2], samples)
        grown.append(TokenBatch(torch.from_numpy(np.concatenate([grid.numpy(), filler], axis=1)), samples))
    return grown
