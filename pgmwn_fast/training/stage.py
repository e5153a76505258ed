"""Runs one stage of training by epochs: validation, early stopping and checkpoints."""

import logging
import signal
from collections.abc import Callable, Sequence
from contextlib import closing, nullcontext
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch

from pgmwn_fast.training.averaging import mixed_state
from pgmwn_fast.training.checkpoints import Checkpoints
from pgmwn_fast.training.curves import Curves
from pgmwn_fast.training.job import Job
from pgmwn_fast.training.loop import Loop
from pgmwn_fast.training.signals import held_signals

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Validation:
    score: Callable[[], dict[str, float] | None] = lambda: None
    chooses_epoch: bool = False
    """Keep the best epoch by macro-F1, and stop early. Otherwise the last is kept."""
    patience: int = 3
    """Training stops after this many epochs with no better macro-F1."""
    average_best: Sequence[float] = (1.0,)
    """The model that is kept is the mean of the best epochs with these weights, best first."""
    to_beat: float | None = None
    """The macro-F1 that the model starts with. If no epoch reaches it, the model stays as it is."""


_NO_VALIDATION = Validation()
_START = -1  # as an epoch's index


class Stage:
    def __init__(
        self,
        job: Job,
        steps: int,
        checkpoints: Checkpoints | None,
        validation: Validation = _NO_VALIDATION,
        show_progress: bool = False,
        tensorboard: str | None = None,
    ) -> None:
        self._job, self._steps = job, steps
        self._show_progress, self._tensorboard = show_progress, tensorboard
        self._checkpoints, self._validation = checkpoints, validation
        self._epochs: list[dict[str, Any]] = []
        self._kept: dict[int, list[dict[str, Any]]] = {}
        """The modules' states after the best epochs, by the epoch's index, best first."""

    @property
    def _best(self) -> int:
        return next(iter(self._kept), 0)

    def run(self) -> dict[str, Any]:
        """Goes on from the stage's checkpoint, if any. Leaves the job's modules as after the epoch that is kept."""
        summary = self._finish()
        # The next stage draws its new layers alike, whether this one ran here or came from a checkpoint.
        torch.default_generator.manual_seed(int(self._job.random("next stage", 0).integers(2**63)))
        return summary

    def _finish(self) -> dict[str, Any]:
        job, checkpoints = self._job, self._checkpoints
        saved = checkpoints.load(job.name) if checkpoints else None
        if saved and "summary" in saved:
            job.state.load_modules(saved["modules"])
            job.state.step = saved["summary"]["train_steps"]
            return saved["summary"]
        loop = self._resumed_loop(saved) if saved else Loop(job, self._steps, self._show_progress)
        if not saved and self._validation.to_beat is not None:
            self._kept = {_START: deepcopy(job.state.module_states())}
        del saved
        with loop, held_signals(enabled=checkpoints is not None) as signals:
            self._train(loop, signals)
        best, *_ = states = list(self._kept.values())
        model = mixed_state([modules[0] for modules in states], self._validation.average_best)
        job.state.load_modules([model, *best[1:]])
        summary = {
            "train_steps": job.state.step,
            "train_seconds": loop.seconds,
            "cuda_graphs": loop.runner.use_graphs,
            "best_epoch": self._best + 1,
            "epochs": self._epochs,
        }
        if checkpoints:
            checkpoints.save(job.name, {"modules": job.state.module_states(), "summary": summary})
        return summary

    def _is_over(self) -> bool:
        is_stale = len(self._epochs) - 1 - self._best >= self._validation.patience
        return is_stale or self._job.state.step >= self._steps

    def _train(self, loop: Loop, signals: list[int]) -> None:
        state, checkpoints, ranks = self._job.state, self._checkpoints, self._job.ranks

        def must_save(epoch_ended: bool = False) -> bool:
            return checkpoints is not None and ranks.any(bool(signals) or checkpoints.is_due(epoch_ended))

        tensorboard = self._tensorboard if ranks.is_first else None
        with closing(Curves(tensorboard, self._job.name, state.step)) as curves:
            while not self._is_over():
                epoch_end = min((len(self._epochs) + 1) * self._job.steps_per_epoch, self._steps)
                loop.run_to(epoch_end, pause=must_save)
                epoch_ended = state.step == epoch_end
                if epoch_ended:
                    self._end_epoch(loop, curves)
                # Read once: it may change while the checkpoint is written.
                is_stopped = ranks.any(bool(signals))
                if is_stopped or (not self._is_over() and must_save(epoch_ended)):
                    self._save(loop)
                if is_stopped:
                    logger.info("\nSaved at step %d. Add --resume to the same command to go on.", state.step)
                    signals[:] = signals or [signal.SIGINT]  # another rank got it
                    return

    def _end_epoch(self, loop: Loop, curves: Curves) -> None:
        state, average = self._job.state, self._job.average
        with nullcontext() if average is None else average.applied():
            loss, scores = loop.take_mean_loss(), self._validation.score()
            self._epochs.append({"step": state.step, "loss": loss, "valid": scores})
            self._keep_if_among_best()
        curves.add(
            state.step, {"loss": loss} | {f"valid/{name}": value for name, value in (scores or {}).items()}
        )
        if scores is not None:
            loop.progress.set_postfix(epoch=len(self._epochs), valid_macro_f1=f"{scores['macro_f1']:.3f}")

    def _keep_if_among_best(self) -> None:
        def merit(epoch: int) -> tuple[float | None, int]:
            if epoch == _START:
                return self._validation.to_beat, epoch
            return self._epochs[epoch]["valid"]["macro_f1"] if self._validation.chooses_epoch else 0.0, epoch

        ranked = sorted([*self._kept, len(self._epochs) - 1], key=merit, reverse=True)
        best = ranked[: len(self._validation.average_best)]
        self._kept = {
            epoch: self._kept.get(epoch) or deepcopy(self._job.state.module_states()) for epoch in best
        }

    def _save(self, loop: Loop) -> None:
        assert self._checkpoints is not None
        state = self._job.state
        current = state.step if self._job.average is None else None  # not the same weights twice
        saved = {
            "state": state.state_dict(),
            "loop": loop.state_dict(),
            "epochs": self._epochs,
            "kept": {
                epoch: None if epoch != _START and self._epochs[epoch]["step"] == current else modules
                for epoch, modules in self._kept.items()
            },
        }
        self._checkpoints.save(self._job.name, saved)

    def _resumed_loop(self, saved: dict[str, Any]) -> Loop:
        job = self._job
        job.state.load_state_dict(saved["state"])
        self._epochs = saved["epochs"]
        self._kept = {epoch: modules or saved["state"]["modules"] for epoch, modules in saved["kept"].items()}
        logger.info("Resuming %s at step %d of %d.", job.name, job.state.step, self._steps)
        loop = Loop(job, self._steps, self._show_progress)
        loop.load_state_dict(saved["loop"])
        return loop
