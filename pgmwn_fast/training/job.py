"""Defines what the loop needs of a kind of training: its batches and its step."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pgmwn_fast.data.packing import Packer, TokenBatch, to_device
from pgmwn_fast.data.tokens import Tokens
from pgmwn_fast.meta.parts import MicroBatch, SplitBatch
from pgmwn_fast.training.averaging import WeightAverage
from pgmwn_fast.training.ranks import Ranks
from pgmwn_fast.training.state import TrainingState


@dataclass(frozen=True)
class StepOptions:
    """How a job draws its batches and runs its steps. The fields are those of `TrainConfig`."""

    batch_size: int
    seed: int = 0
    micro_batch_size: int | None = None
    cuda_graphs: bool = True


class StepInputs(NamedTuple):
    """All that the host tells a step. The shapes and the flag choose the CUDA graph."""

    tensors: list[Tensor]
    perturbs_weights: bool = False

    def to(self, device: torch.device) -> "StepInputs":
        return self._replace(tensors=[to_device(tensor, device) for tensor in self.tensors])


class Job(ABC):
    """Says what a batch and a step are for one kind of training."""

    name: str
    state: TrainingState
    average: WeightAverage | None = None
    """If set, it is this that gets scored and kept."""

    def __init__(
        self, rows: int, options: StepOptions, device: torch.device, packer: Packer, ranks: Ranks
    ) -> None:
        self.epoch_size, self.batch_size = rows, min(options.batch_size, rows)
        self.seed, self.device, self.ranks = options.seed, device, ranks
        own = ranks.share(self.batch_size)
        stride = options.micro_batch_size or self.batch_size
        starts = range(own.start, own.stop, stride)
        self._places = [slice(start, min(start + stride, own.stop)) for start in starts] or [own]
        self.parts = [place if place.stop > place.start else slice(0, 1) for place in self._places]
        """The rows of a batch that this rank runs, by micro-batch. With none of its own, it runs a stand-in."""
        is_whole = ranks.count == 1 and len(self.parts) == 1
        self.use_graphs = (
            options.cuda_graphs and device.type == "cuda" and packer.layout != "padded" and is_whole
        )
        self.has_static_shapes = self.use_graphs
        """Whether batches are filled up to one of a few sizes."""
        self.packer = packer
        self._shuffled = (-1, np.arange(0))

    @property
    def steps_per_epoch(self) -> int:
        return -(-self.epoch_size // self.batch_size)

    def epoch_rows(self, generator: np.random.Generator) -> np.ndarray:
        return generator.permutation(self.epoch_size)

    def random(self, purpose: str, index: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, index, *f"{self.name} {purpose}".encode()])

    def batch_rows(self, step: int) -> np.ndarray:
        """Returns a step's rows. An epoch's last batch is filled from its first, so that all have one size."""
        epoch, position = divmod(step, self.steps_per_epoch)
        if self._shuffled[0] != epoch:
            self._shuffled = epoch, self.epoch_rows(self.random("order", epoch))
        return self._shuffled[1][(position * self.batch_size + np.arange(self.batch_size)) % self.epoch_size]

    def pack(self, *batches: Tokens) -> list[Tensor]:
        """Returns the grid of each batch."""
        packed = (
            self.packer.pack_for_graphs(batches) if self.has_static_shapes else map(self.packer.pack, batches)
        )
        return [batch.grid for batch in packed]

    def token_batch(self, grid: Tensor, samples: int) -> TokenBatch:
        """Wraps one of the grids from `pack`, once it is on the device."""
        if self.packer.layout != "varlen":
            return TokenBatch(grid, samples, grid.shape[2])
        may_read_grid = grid.is_cpu and not self.has_static_shapes
        return TokenBatch(grid, samples, None if may_read_grid else self.packer.length)

    def split(self, batches: Iterable[Any]) -> SplitBatch:
        """Makes one `SplitBatch` from a batch for each of `parts`."""
        parts = [MicroBatch(*pair) for pair in zip(batches, self._places, strict=True)]
        return SplitBatch(parts, self.batch_size, self.ranks.count > 1)

    @abstractmethod
    def prepare(self, step: int, steps: int) -> StepInputs:
        """Does the host's part of a step: it sets the learning rates and returns the inputs."""

    @abstractmethod
    def step(self, inputs: StepInputs) -> Tensor:
        """Does the device's part, and returns the loss. It reads nothing back from the device."""

    def share_in_average(self, step: int, steps: int) -> float:
        """Returns the share in `average` of the weights after `step`."""
        return 0.0
