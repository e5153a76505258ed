"""The one training loop."""

import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from tqdm import tqdm

from pgmwn_fast.errors import UserError
from pgmwn_fast.ops._encoder.dropout import seed_generator
from pgmwn_fast.training.graphs import StepRunner
from pgmwn_fast.training.hardware import naming_lack_of_memory
from pgmwn_fast.training.job import Job

# Reading the flag waits for the GPU, which should stay some steps behind the host.
_STEPS_PER_CHECK = {"cpu": 1, "cuda": 32}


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
        started = time.perf_counter()
        with torch.cuda.device_of(self._loss_sum), state.training():
            is_last = state.step >= end
            while not is_last:
                self.take_step()
                is_last = state.step == end or pause()
                if is_last or state.step % _STEPS_PER_CHECK[job.device.type] == 0:
                    self._check_loss()
                self.progress.update(job.batch_size)
        self.seconds += time.perf_counter() - started

    def take_step(self) -> None:
        """Starts one step, within `state.training()`. It does not wait for the device."""
        job, step = self._job, self._job.state.step
        seed_generator(job.device, int(job.random("dropout", step).integers(2**63)) + job.ranks.index)
        with naming_lack_of_memory(max(part.stop - part.start for part in job.parts)):
            self._loss_sum += self.runner(job.prepare(step, self.steps))
        if job.average is not None:
            job.average.update(job.share_in_average(step, self.steps))
        self._summed_steps += 1
        job.state.step = step + 1

    def _check_loss(self) -> None:
        if not self._loss_sum.isfinite():
            raise UserError(
                f"the loss is not finite by step {self._job.state.step}: lower --learning-rate, train without --amp, "
                "or check the encoder's weights"
            )

    def take_mean_loss(self) -> float:
        """Returns the mean loss of the steps since the last call."""
        mean = float(self._loss_sum) / max(self._summed_steps, 1)
        self._loss_sum.zero_()
        self._summed_steps = 0
        return mean

    def state_dict(self) -> dict[str, Any]:
        return {"loss_sum": self._loss_sum, "summed_steps": self._summed_steps, "seconds": self.seconds}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._loss_sum.copy_(state["loss_sum"])
        self._summed_steps, self.seconds = state["summed_steps"], state["seconds"]
