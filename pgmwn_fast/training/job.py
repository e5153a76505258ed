"""Defines what the loop needs of a kind of training: its batches and its step."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pgmwn_fast.data.packing import Packer, TokenBatch, to_common_size
from pgmwn_fast.data.tokens import Tokens
from pgmwn_fast.meta.parts import Part, SplitBatch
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


class Job(ABC):
    """What a batch and a step are for one kind of training."""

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
        self._places = [
            slice(start, min(start + stride, own.stop)) for start in range(own.start, own.stop, stride)
        ] or [own]
        self.parts = [place if place.stop > place.start else slice(0, 1) for place in self._places]
        """The rows of a batch that this rank runs, by micro-batch. With none of its own, it runs a stand-in."""
        is_whole = ranks.count == 1 and len(self.parts) == 1
        self.use_graphs = options.cuda_graphs and device.type == "cuda" and packer.share_lines and is_whole
        self.packer = packer
        self.line_counts: list[int] | None = None
        """If set, every batch is filled up to one of these sizes."""
        self._shuffled = (-1, np.arange(0))

    @property
    def steps_per_epoch(self) -> int:
        return -(-self.epoch_size // self.batch_size)

    def epoch_rows(self, generator: np.random.Generator) -> np.ndarray:
        return generator.permutation(self.epoch_size)

    def random(self, purpose: str, index: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, index, *f"{self.name} {purpose}".encode()])

    def batch_rows(self, step: int) -> np.ndarray:
        """An epoch's last batch is filled from its first, so that every step has the same number of rows."""
        epoch, position = divmod(step, self.steps_per_epoch)
        if self._shuffled[0] != epoch:
            self._shuffled = epoch, self.epoch_rows(self.random("order", epoch))
        return self._shuffled[1][(position * self.batch_size + np.arange(self.batch_size)) % self.epoch_size]

    def pack(self, *batches: Tokens) -> list[TokenBatch]:
        packed = [self.packer.pack(tokens) for tokens in batches]
        return packed if self.line_counts is None else to_common_size(packed, self.line_counts)

    def split(self, batches: Iterable[Any]) -> SplitBatch:
        """From a batch for each of `parts`."""
        parts = [Part(*pair) for pair in zip(batches, self._places, strict=True)]
        return SplitBatch(parts, self.batch_size, self.ranks.count > 1)

    @abstractmethod
    def prepare(self, step: int, steps: int) -> list[Tensor]:
        """The host's part of a step: sets the learning rates and returns the inputs."""

    @abstractmethod
    def step(self, inputs: Sequence[Tensor]) -> Tensor:
        """The device's part. It returns the loss, has static shapes and reads nothing back."""

    def share_in_average(self, step: int, steps: int) -> float:
        """Of the weights after `step`."""
        return 0.0
