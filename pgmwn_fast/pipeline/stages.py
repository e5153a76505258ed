"""Runs the stages of training: SimCSE, the reweighted main stage, cRT's new last layer, and the held-out rows."""

import logging
import math
import sys
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import nn

from pgmwn_fast.config import TrainConfig
from pgmwn_fast.data.splits import Split, Splits
from pgmwn_fast.data.splitting import FEW_VALIDATION_ROWS
from pgmwn_fast.data.tokens import Tokens
from pgmwn_fast.inference.metrics import classification_metrics
from pgmwn_fast.inference.predictor import Predictor
from pgmwn_fast.methods.categorize import CategorizeJob, Examples, RetrainJob
from pgmwn_fast.methods.continued import ContinuedJob
from pgmwn_fast.methods.history import PastVisits
from pgmwn_fast.methods.recipes import Recipe
from pgmwn_fast.methods.settled import HeldOutJob, SettledJob
from pgmwn_fast.methods.simcse import SimCSEJob
from pgmwn_fast.models.classifier import Classifier
from pgmwn_fast.models.saved import TrainedModel
from pgmwn_fast.pipeline.warm_start import WarmStart
from pgmwn_fast.training.checkpoints import Checkpoints
from pgmwn_fast.training.job import Job, StepOptions
from pgmwn_fast.training.ranks import Ranks
from pgmwn_fast.training.stage import Stage, Validation

_HELD_OUT_SHARE_OF_MAX_STEPS = 0.2

logger = logging.getLogger(__name__)


def examples_of(split: Split) -> Examples:
    reviewed = split.catalogue.reviewed
    return Examples(split.tokens, split.targets, None if reviewed is None else np.array(reviewed))


def score(model: TrainedModel, valid: Split, ranks: Ranks) -> dict[str, float] | None:
    """Scores the model after an epoch. Each rank runs a share of the rows, and all get the scores."""
    if not valid:
        return None
    chosen, share = np.zeros(len(valid), dtype=np.int64), ranks.share(len(valid))
    chosen[share] = Predictor(model).answers(valid.tokens.select(share)).categories
    return classification_metrics(valid.targets, ranks.summed(chosen))


@dataclass(frozen=True)
class Stages:
    config: TrainConfig
    model: TrainedModel
    splits: Splits
    checkpoints: Checkpoints | None
    ranks: Ranks

    def run(
        self, start: WarmStart, first_visits: PastVisits | None, is_replaced: np.ndarray
    ) -> tuple[CategorizeJob, dict[str, Any]]:
        """Trains `model` in place, up to the audit. Returns the main stage's job and its summary.

        `first_visits` and `is_replaced` are the label model's opinion of every row, and where it changed the target.
        """
        splits, recipe = self.splits, self.config.chosen_recipe
        message = "Training on %d rows in %d categories; validating on %d."
        logger.info(message, len(splits.training_rows), len(splits.names), len(splits.valid))
        if not self._validation().chooses_epoch:
            logger.warning("That is too few validation rows to trust their score or to stop early by it.")

        self._run_simcse()
        shared = self._learning(splits.training_rows)
        job: CategorizeJob
        rows = splits.training_rows
        if start.model is None:
            job = CategorizeJob(*shared, self._trusted(), self.ranks)
        else:
            earlier = start.earlier_history(splits, self.model.card.categories, is_replaced[rows])
            job = ContinuedJob(*shared, self._trusted(), self.ranks, earlier, self.config.epochs is not None)
        if first_visits is not None:
            history = job.objective.history
            history.restore(history.past().followed_by(first_visits.select(rows)), splits.data.targets[rows])
        steps = self._training_steps(job)
        if recipe.weighting == "prior":  # the rest is left to `train_longer`. The baselines run as published
            steps = min(steps, self._default_steps(job))
        progress = self._run_stage(job, steps, self._validation())
        if recipe.retrain_classifier:
            retraining = RetrainJob(*shared, self.ranks)
            self._run_stage(retraining, self._steps_in(1, retraining))
        return job, progress

    def steps_left(self, job: CategorizeJob, progress: dict[str, Any]) -> int:
        """Counts the steps that were asked for beyond the main stage's, unless that has stopped early."""
        is_stale = len(progress["epochs"]) - progress["best_epoch"] >= job.recipe.patience
        return 0 if is_stale else self._training_steps(job) - progress["train_steps"]

    def train_longer(
        self, steps: int, weight_net: nn.Module, past: PastVisits, progress: dict[str, Any]
    ) -> dict[str, Any]:
        """Takes the steps beyond the recipe's own, with the labels judged already. Returns the joint summary."""
        rows, epochs = self.splits.training_rows, progress["epochs"]
        job = SettledJob(*self._learning(rows), self._trusted(), self.ranks, weight_net, past.select(rows))
        validation = self._validation()
        if validation.chooses_epoch:
            validation = replace(validation, to_beat=epochs[progress["best_epoch"] - 1]["valid"]["macro_f1"])
        more = self._run_stage(job, steps, validation)
        later = [epoch | {"step": progress["train_steps"] + epoch["step"]} for epoch in more["epochs"]]
        return progress | {
            "train_steps": progress["train_steps"] + more["train_steps"],
            "train_seconds": progress["train_seconds"] + more["train_seconds"],
            "best_epoch": len(epochs) + more["best_epoch"] if more["best_epoch"] else progress["best_epoch"],
            "epochs": epochs + later,
        }

    def learn_held_out(
        self, is_new: np.ndarray, weight_net: nn.Module, past: PastVisits, main_epochs: int
    ) -> int:
        """Trains on the held-out rows that `is_new` marks. Returns the number of steps."""
        if not is_new.any():
            return 0
        rows = self.splits.learned_rows
        is_new = np.concatenate([np.zeros(len(self.splits.training_rows), dtype=bool), is_new])
        job = HeldOutJob(
            *self._learning(rows), self.ranks, weight_net, past.select(rows), is_new, main_epochs
        )
        steps = job.steps
        if self.config.max_steps:
            steps = min(steps, math.ceil(_HELD_OUT_SHARE_OF_MAX_STEPS * self.config.max_steps))
        self._run_stage(job, steps, Validation())
        self._encode_live_names()
        return steps

    def _learning(self, rows: np.ndarray) -> tuple[Classifier, Examples, Tokens, Recipe, StepOptions]:
        """Returns the first arguments of a job that learns from `rows` of the main file."""
        examples, recipe = examples_of(self.splits.data).select(rows), self.config.chosen_recipe
        return self.model.classifier, examples, self.splits.names, recipe, self._step_options()

    def _validation(self) -> Validation:
        recipe, chooses_epoch = self.config.chosen_recipe, len(self.splits.valid) >= FEW_VALIDATION_ROWS
        return Validation(self._score_epoch, chooses_epoch, recipe.patience, recipe.average_best)

    def _step_options(self) -> StepOptions:
        config = self.config
        return StepOptions(config.batch_size, config.seed, config.micro_batch_size, config.cuda_graphs)

    def _trusted(self) -> Examples | None:
        """Returns the trusted rows whose label is one of the model's."""
        trusted = self.splits.trusted
        if trusted is None:
            return None
        return examples_of(trusted).select(np.flatnonzero(trusted.targets < len(self.splits.names)))

    def _run_simcse(self) -> None:
        steps, epochs = self.config.simcse_steps, self.config.chosen_recipe.simcse_epochs
        if steps == 0 or not (steps or epochs):
            return
        titles = (self.splits.data.catalogue.titles[row] for row in self.splits.training_rows)
        texts = list(
            dict.fromkeys([*titles, *self.model.card.categories])
        )  # a repeat would be its own negative
        job = SimCSEJob(self.model.classifier, self.model.tokenize(texts), self._step_options(), self.ranks)
        self._run_stage(job, steps or self._steps_in(epochs, job))

    def _run_stage(self, job: Job, steps: int, validation: Validation | None = None) -> dict[str, Any]:
        config = self.config
        validation = validation or Validation(average_best=config.chosen_recipe.average_best)
        stage = Stage(job, steps, self.checkpoints, validation, config.show_progress, config.tensorboard)
        summary = stage.run()
        for optimizer in job.state.optimizers:  # the next stage and the n-gram model need the room
            optimizer.state.clear()
        return summary

    def _steps_in(self, epochs: int, job: Job) -> int:
        return min(epochs * job.steps_per_epoch, self.config.max_steps or sys.maxsize)

    def _training_steps(self, job: CategorizeJob) -> int:
        """Counts the steps that were asked for."""
        if self.config.epochs:
            return self._steps_in(self.config.epochs, job)
        return self.config.max_steps or self._default_steps(job)

    def _default_steps(self, job: CategorizeJob) -> int:
        """Counts the recipe's own steps. A small file gets more epochs."""
        needed_epochs = math.ceil(job.recipe.min_steps / job.steps_per_epoch)
        return self._steps_in(min(max(job.recipe.epochs, needed_epochs), job.recipe.max_epochs), job)

    def _encode_live_names(self) -> None:
        if self.config.chosen_recipe.live_categories:
            self.model.classifier.encode_names(self.splits.names)

    def _score_epoch(self) -> dict[str, float] | None:
        self._encode_live_names()
        return score(self.model, self.splits.valid, self.ranks)
