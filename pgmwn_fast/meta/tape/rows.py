"""Says which sample owns each row of a layer's output."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from pgmwn_fast.ops._encoder.sums import sample_sums
from pgmwn_fast.ops.dispatch import has_layer_kernels


class Rows(Protocol):
    """Assigns each index along one axis to one of N samples."""

    @property
    def axis(self) -> int: ...

    def spread(self, values: Tensor, size: int) -> Tensor:
        """Takes [N] to [size]: each row gets the value of its sample."""

    def collect(self, values: Tensor) -> Tensor:
        """Takes [size, F] to [N, F]: each sample gets the sum of its rows."""


@dataclass(frozen=True)
class RegularRows:
    """Every sample has the same number of rows: side by side, or `interleaved` with the other samples'."""

    axis: int
    samples: int
    interleaved: bool = False

    def spread(self, values: Tensor, size: int) -> Tensor:
        if size == self.samples:
            return values
        copies = size // self.samples
        return values.repeat(copies) if self.interleaved else values.repeat_interleave(copies)

    def collect(self, values: Tensor) -> Tensor:
        if len(values) == self.samples:
            return values
        if self.interleaved:
            return values.unflatten(0, (-1, self.samples)).sum(0)
        return values.unflatten(0, (self.samples, -1)).sum(1)


class PackedRows:
    """Row t belongs to sample `owner[t]`. Filler rows have the owner N, and count for nothing."""

    axis = 0

    def __init__(self, owner: Tensor, samples: int) -> None:
        self.owner = owner
        self.samples = samples

    def spread(self, values: Tensor, size: int) -> Tensor:
        return torch.nn.functional.pad(values, (0, 1))[self.owner]

    def collect(self, values: Tensor) -> Tensor:
        fused = not values.requires_grad and has_layer_kernels(values)
        return sample_sums(values, self.owner, self.samples, fused)


def spread_over(rows: Rows, values: Tensor, like: Tensor) -> Tensor:
    """Returns per-sample `values` [N] in the dtype of `like` and shaped to broadcast against it."""
    spread = rows.spread(values.to(like.dtype), like.shape[rows.axis])
    return spread.view(-1, *[1] * (like.dim() - rows.axis - 1))
