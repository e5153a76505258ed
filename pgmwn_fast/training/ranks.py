"""The processes that `torchrun` starts: which rows each takes, and how they agree on what to do next."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from pgmwn_fast.errors import UserError
from pgmwn_fast.training.hardware import choose_device


@dataclass(frozen=True)
class Ranks:
    """Every rank must make the same calls in the same order."""

    index: int = 0
    count: int = 1
    host_group: Any = None
    """Always gloo, so that no GPU is waited for. The default group carries the steps' tensors."""

    @property
    def is_first(self) -> bool:
        return self.index == 0

    def share(self, size: int) -> slice:
        """Returns this rank's part of `size` rows. It may be empty."""
        return slice(size * self.index // self.count, size * (self.index + 1) // self.count)

    def summed(self, values: np.ndarray) -> np.ndarray:
        """Sums `values` over the ranks, in place."""
        if self.count > 1:
            dist.all_reduce(torch.from_numpy(values), group=self.host_group)
        return values

    def any(self, flag: bool) -> bool:
        return flag if self.count == 1 else bool(self.summed(np.array([int(flag)]))[0])

    def from_first[Result](self, action: Callable[[], Result]) -> Result:
        """Only the first rank runs `action`. All get its result or its `UserError`, so they need no shared disk."""
        if self.count == 1:
            return action()
        outcome: list[Any] = [None]
        if self.is_first:
            try:
                outcome = [action()]
            except UserError as error:
                outcome = [error]
        dist.broadcast_object_list(outcome, group=self.host_group)
        if isinstance(outcome[0], UserError):
            raise outcome[0]
        return outcome[0]


ALONE = Ranks()


@contextmanager
def started_ranks(device_name: str | None, timeout_seconds: float) -> Iterator[Ranks]:
    """Joins the other processes, if the environment names any. Each takes the GPU of its local rank."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or "RANK" not in os.environ:
        yield ALONE
        return
    if device_name and ":" in device_name:
        raise UserError(
            f"under torchrun each process takes its own GPU: give --device cuda, not {device_name}"
        )
    timeout, gpu = timedelta(seconds=timeout_seconds), None
    if choose_device(device_name).type == "cuda":
        local_rank, gpus = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
        if local_rank >= gpus:
            raise UserError(
                f"this machine has {gpus} GPUs, and each process needs its own: lower --nproc-per-node"
            )
        gpu = torch.device("cuda", local_rank)
        torch.cuda.set_device(gpu)
    try:
        # Given its device, NCCL connects now and not within the first step.
        dist.init_process_group("nccl" if gpu else "gloo", timeout=timeout, device_id=gpu)
        yield Ranks(dist.get_rank(), dist.get_world_size(), dist.new_group(backend="gloo", timeout=timeout))
    except RuntimeError as error:
        # gloo raises plain RuntimeErrors, which name its source file.
        if not isinstance(error, dist.DistError) and "gloo" not in str(error).lower():
            raise
        cause = str(error).strip().partition("\n")[0].rpartition("] ")[2].partition(". ")[0]
        raise UserError(
            f"another process has stopped, or did not answer within --rank-timeout ({cause}). "
            "Add --resume to the same command to go on"
        ) from error
    dist.destroy_process_group()
