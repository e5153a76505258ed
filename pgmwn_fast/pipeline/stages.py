"""Runs the stages that a recipe asks for: SimCSE, the reweighted training, and cRT's new last layer."""

import logging
import math
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from pgmwn_fast.config import TrainConfig
from pgmwn_fast.data.splits import Split, Splits
from pgmwn_fast.inference.metrics import classification_metrics
from pgmwn_fast.inference.predictor import Predictor
from pgmwn_fast.methods.categorize import CategorizeJob, Examples, RetrainJob
from pgmwn_fast.methods.continued import ContinuedJob
from pgmwn_fast.methods.simcse import SimCSEJob
from pgmwn_fast.models.saved import TrainedModel
from pgmwn_fast.pipeline.warm_start import WarmStart
from pgmwn_fast.training.checkpoints import Checkpoints
from pgmwn_fast.training.job import Job, StepOptions
from pgmwn_fast.training.ranks import Ranks
from pgmwn_fast.training.stage import Stage, Validation

_FEW_VALIDATION_ROWS = 100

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

    def run(self, start: WarmStart) -> tuple[CategorizeJob, dict[str, Any]]:
        """Trains `model` in place. Returns the main stage's job, and its summary for `metrics.json`."""
        splits, recipe = self.splits, self.config.chosen_recipe
        message = "Training on %d rows in %d categories; validating on %d."
        logger.info(message, len(splits.training_rows), len(splits.names), len(splits.valid))
        chooses_epoch = len(splits.valid) >= _FEW_VALIDATION_ROWS
        if not chooses_epoch:
            logger.warning("That is too few validation rows to trust their score or to stop early by it.")

        self._run_simcse()
        training = examples_of(splits.data).select(splits.training_rows)
        shared = self.model.classifier, training, splits.names, recipe, self._step_options()
        job: CategorizeJob
        if start.model is None:
            job = CategorizeJob(*shared, self._trusted(), self.ranks)
        else:
            earlier = start.earlier_history(splits, self.model.card.categories)
            job = ContinuedJob(*shared, self._trusted(), self.ranks, earlier, self.config.epochs is not None)
        validation = Validation(self._score_epoch, chooses_epoch, recipe.patience, recipe.average_best)
        progress = self._run_stage(job, self._training_steps(job), validation)
        if recipe.retrain_classifier:
            retraining = RetrainJob(*shared, self.ranks)
            self._run_stage(retraining, self._steps_in(1, retraining))
        return job, progress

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
        return Stage(job, steps, self.checkpoints, validation, config.show_progress, config.tensorboard).run()

    def _steps_in(self, epochs: int, job: Job) -> int:
        return min(epochs * job.steps_per_epoch, self.config.max_steps or sys.maxsize)

    def _training_steps(self, job: CategorizeJob) -> int:
        """Counts the main stage's steps. Left to the recipe, a small file gets more epochs."""
        if self.config.epochs:
            return self._steps_in(self.config.epochs, job)
        if self.config.max_steps:
            return self.config.max_steps
        needed_epochs = math.ceil(job.recipe.min_steps / job.steps_per_epoch)
        return self._steps_in(min(max(job.recipe.epochs, needed_epochs), job.recipe.max_epochs), job)

    def _score_epoch(self) -> dict[str, float] | None:
        if self.config.chosen_recipe.live_categories:
            self.model.classifier.encode_names(self.splits.names)
        return score(self.model, self.splits.valid, self.ranks)
