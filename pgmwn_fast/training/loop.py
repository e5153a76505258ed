"""The one training loop."""

import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from pgmwn_fast.data.packing import Packer, TokenBatch, to_common_size
from pgmwn_fast.data.tokens import Tokens
from pgmwn_fast.errors import UserError
from pgmwn_fast.meta.parts import Part, SplitBatch
from pgmwn_fast.settings import Settings
from pgmwn_fast.training.averaging import WeightAverage
from pgmwn_fast.training.graphs import StepRunner
from pgmwn_fast.training.hardware import naming_lack_of_memory, seed_generator
from pgmwn_fast.training.ranks import Ranks
from pgmwn_fast.training.state import TrainingState

# Reading the flag waits for the GPU, which should stay some steps behind the host.
_STEPS_PER_CHECK = {"cpu": 1, "cuda": 32}


class Job(ABC):
    """What a batch and a step are for one kind of training."""

    name: str
    state: TrainingState
    average: WeightAverage | None = None
    """If set, it is this that gets scored and kept."""

    def __init__(
        self, rows: int, settings: Settings, device: torch.device, packer: Packer, ranks: Ranks
    ) -> None:
        self.epoch_size, self.batch_size = rows, min(settings.batch_size, rows)
        self.seed, self.device, self.ranks = settings.seed, device, ranks
        own = ranks.share(self.batch_size)
        stride = settings.micro_batch_size or self.batch_size
        self._places = [
            slice(start, min(start + stride, own.stop)) for start in range(own.start, own.stop, stride)
        ] or [own]
        self.parts = [place if place.stop > place.start else slice(0, 1) for place in self._places]
        """The rows of a batch that this rank runs, by micro-batch. With none of its own, it runs a stand-in."""
        is_whole = ranks.count == 1 and len(self.parts) == 1
        self.use_graphs = settings.cuda_graphs and device.type == "cuda" and packer.share_lines and is_whole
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


class Loop:
    def __init__(self, job: Job, steps: int, show_progress: bool = True) -> None:
        self._job, self.steps = job, steps
        self.runner = StepRunner(job.step, job.state, job.device, job.use_graphs)
        self.seconds = 0.0
        """Spent in steps."""
        self._loss_sum = torch.zeros((), device=job.device)  # also the flag: it stays non-finite
        self._summed_steps = 0
        self.progress = tqdm(
            initial=job.state.step * job.batch_size,
            total=steps * job.batch_size,
            desc=job.name,
            unit=" rows",
            smoothing=0.05,
            mininterval=0.2 if sys.stderr.isatty() else 15,
            maxinterval=60,
            disable=not (show_progress and job.ranks.is_first),
        )

    def __enter__(self) -> "Loop":
        return self

    def __exit__(self, *error: object) -> None:
        self.progress.close()

    def run(self, count: int) -> float:
        """Takes `count` more steps, or as many as are left, and returns their mean loss."""
        self.run_to(min(self._job.state.step + count, self.steps))
        return self.take_mean_loss()

    def run_to(self, end: int, pause: Callable[[], bool] = lambda: False) -> None:
        """Takes steps until `end` are done, or until `pause` says so after one."""
        job, state = self._job, self._job.state
        for module in state.modules:
            module.train()
        started = time.perf_counter()
        for step in range(state.step, end):
            seed_generator(job.device, int(job.random("dropout", step).integers(2**63)) + job.ranks.index)
            with naming_lack_of_memory(max(part.stop - part.start for part in job.parts)):
                self._loss_sum += self.runner(job.prepare(step, self.steps))
            if job.average is not None:
                job.average.update(job.share_in_average(step, self.steps))
            self._summed_steps += 1
            state.step = step + 1
            is_last = state.step == end or pause()
            if (
                is_last or state.step % _STEPS_PER_CHECK[job.device.type] == 0
            ) and not self._loss_sum.isfinite():
                raise UserError(
                    f"the loss is not finite by step {state.step}: lower --learning-rate, train without --amp, "
                    "or check the encoder's weights"
                )
            self.progress.update(job.batch_size)
            if is_last:
                break
        self.seconds += time.perf_counter() - started

    def take_mean_loss(self) -> float:
        """Of the steps since the last call."""
        mean = float(self._loss_sum) / max(self._summed_steps, 1)
        self._loss_sum.zero_()
        self._summed_steps = 0
        return mean

    def state_dict(self) -> dict[str, Any]:
        return {"loss_sum": self._loss_sum, "summed_steps": self._summed_steps, "seconds": self.seconds}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._loss_sum.copy_(state["loss_sum"])
        self._summed_steps, self.seconds = state["summed_steps"], state["seconds"]
