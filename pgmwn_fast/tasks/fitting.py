"""Algorithm 1 from end to end: labelled titles in; a model, its metrics and a label audit out."""

import logging
import sys
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pgmwn_fast.data.catalogue import Catalogue
from pgmwn_fast.data.splitting import Inputs
from pgmwn_fast.data.tokens import Tokens, distinct_ids
from pgmwn_fast.errors import UserError
from pgmwn_fast.methods.categorize import CategorizeJob, Examples, RetrainJob
from pgmwn_fast.methods.simcse import SimCSEJob
from pgmwn_fast.models.saved import TrainedModel
from pgmwn_fast.settings import Settings
from pgmwn_fast.tasks.finishing import Trained, finish
from pgmwn_fast.tasks.initial_model import encoder_name, initial_model, origin
from pgmwn_fast.tasks.run import Run
from pgmwn_fast.tasks.scoring import audit_labels, score, to_examples
from pgmwn_fast.tasks.warm_start import ContinuedJob, Start, step_options
from pgmwn_fast.training.checkpoints import Checkpoints
from pgmwn_fast.training.hardware import choose_device
from pgmwn_fast.training.job import Job
from pgmwn_fast.training.ranks import ALONE, Ranks
from pgmwn_fast.training.stage import Stage, Validation

_FEW_VALIDATION_ROWS = 100

logger = logging.getLogger(__name__)


def fit(inputs: Inputs, settings: Settings) -> Run:
    return finish(train(inputs, settings))


def train(
    inputs: Inputs, settings: Settings, checkpoint_folder: Path | None = None, ranks: Ranks = ALONE
) -> Trained:
    """With a `checkpoint_folder`, training goes on from what that holds, and saves its progress there."""
    data, device = inputs.data, choose_device(settings.device)
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        start = Start.of(settings, data, device)
        settings = replace(settings, encoder=encoder_name(settings, data))
        training_rows, valid, test = inputs.split(start.split_seed, start.trained_families)
        start.warn_of_trained_rows("--valid", inputs.valid)
        start.warn_of_trained_rows("--test", inputs.test)
        torch.default_generator.manual_seed(settings.seed)
        model = initial_model(data, settings, device, start)
        parts = _tokenized(model, inputs, valid, test)
        names = model.tokenize(model.category_texts())
        training = parts["--data"].select(training_rows)
        if len(untrained := np.setdiff1d(np.arange(len(names)), training.targets)):
            label = model.card.categories[untrained[0]]
            raise UserError(f"the column 'split' marks no row with the label {label!r} as train")
        checkpoints = None
        if checkpoint_folder is not None:
            checkpoints = Checkpoints(
                checkpoint_folder, settings.checkpoint_seconds, origin(model, training), ranks
            )
        if start.model is not None:
            start.place_new_categories(model, training, names)
        model.classifier.encoder.train_only_tokens(
            distinct_ids([names, *(part.tokens for part in parts.values())])
        )
        _describe_split(len(training_rows), len(names), parts["--valid"])

        _run_simcse(model, (data.titles[row] for row in training_rows), settings, checkpoints, ranks)
        trusted = _known_labels_only(parts.get("--meta-data"), len(names))
        job = (
            CategorizeJob(
                model.classifier, training, names, settings.recipe, step_options(settings), trusted, ranks
            )
            if start.model is None
            else ContinuedJob(start, model, data, training_rows, training, names, settings, trusted, ranks)
        )
        validation = _validation(model, names, parts["--valid"], settings, ranks)
        progress = _run_stage(
            job, settings.training_steps(job.recipe, job.steps_per_epoch), settings, checkpoints, validation
        )
        if settings.recipe.retrain_classifier:
            retraining = RetrainJob(
                model.classifier, training, names, settings.recipe, step_options(settings), ranks
            )
            _run_stage(
                retraining,
                _steps_in(1, retraining, settings),
                settings,
                checkpoints,
                Validation(average_best=settings.recipe.average_best),
            )
    for optimizer in job.state.optimizers:  # a large catalogue's n-gram model needs the room
        optimizer.state.clear()
    model.classifier.encoder.accept_all_tokens()
    audit = audit_labels(model, job, parts["--data"], training_rows)
    return Trained(
        model, job, start, settings, data, valid, test, training_rows, parts, names, audit, progress
    )


def _tokenized(
    model: TrainedModel, inputs: Inputs, valid: Catalogue, test: Catalogue | None
) -> dict[str, Examples]:
    given = {
        "--data": inputs.data,
        "--valid": inputs.valid,
        "--test": inputs.test,
        "--meta-data": inputs.trusted,
    }
    parts = {name: to_examples(model, part, name) for name, part in given.items() if part is not None}
    for name, held_out in {"--valid": valid, "--test": test}.items():
        if held_out is not None and name not in parts:
            parts[name] = parts["--data"].select(
                np.searchsorted(inputs.data.row_numbers, held_out.row_numbers)
            )
    return parts


def _describe_split(training_rows: int, categories: int, valid: Examples) -> None:
    logger.info(
        "Training on %d rows in %d categories; validating on %d.",
        training_rows,
        categories,
        len(valid.targets),
    )
    if len(valid.targets) < _FEW_VALIDATION_ROWS:
        logger.warning("That is too few validation rows to trust their score or to stop early by it.")


def _known_labels_only(trusted: Examples | None, categories: int) -> Examples | None:
    if trusted is None:
        return None
    if not len(rows := np.flatnonzero(trusted.targets < categories)):
        raise UserError("no label of --meta-data occurs in --data")
    return trusted.select(rows)


def _run_simcse(
    model: TrainedModel,
    titles: Iterable[str],
    settings: Settings,
    checkpoints: Checkpoints | None,
    ranks: Ranks,
) -> None:
    if settings.simcse_steps == 0 or not (settings.simcse_steps or settings.recipe.simcse_epochs):
        return
    texts = list(dict.fromkeys([*titles, *model.card.categories]))  # a repeat would be its own negative
    job = SimCSEJob(model.classifier, model.tokenize(texts), step_options(settings), ranks)
    steps = settings.simcse_steps or _steps_in(settings.recipe.simcse_epochs, job, settings)
    _run_stage(job, steps, settings, checkpoints, Validation(average_best=settings.recipe.average_best))


def _run_stage(
    job: Job, steps: int, settings: Settings, checkpoints: Checkpoints | None, validation: Validation
) -> dict[str, Any]:
    return Stage(job, steps, checkpoints, validation, settings.show_progress, settings.tensorboard).run()


def _steps_in(epochs: int, job: Job, settings: Settings) -> int:
    return min(epochs * job.steps_per_epoch, settings.max_steps or sys.maxsize)


def _validation(
    model: TrainedModel, names: Tokens, valid: Examples, settings: Settings, ranks: Ranks
) -> Validation:
    def score_epoch() -> dict[str, float] | None:
        if settings.recipe.live_categories:
            model.classifier.encode_names(names)
        return score(model, valid, ranks)

    return Validation(
        score_epoch,
        len(valid.targets) >= _FEW_VALIDATION_ROWS,
        settings.recipe.patience,
        settings.recipe.average_best,
    )
