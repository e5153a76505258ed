"""Turns a trained classifier into a result: adds the n-gram model, calibrates and scores. The first rank does this."""

import logging
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from pgmwn_fast.config import TrainConfig
from pgmwn_fast.data.relevance import label_gains
from pgmwn_fast.data.splits import Split, Splits
from pgmwn_fast.data.texts import Texts
from pgmwn_fast.data.tokens import Tokens
from pgmwn_fast.inference.acceptance import PRECISIONS, acceptance, confidence_limits, min_confidence
from pgmwn_fast.inference.calibration import fit_temperature
from pgmwn_fast.inference.evaluation import Evaluation, evaluate
from pgmwn_fast.inference.predictor import Predictor, Rows
from pgmwn_fast.methods.audit import Audit
from pgmwn_fast.methods.categorize import CategorizeJob, Examples
from pgmwn_fast.models.saved import TrainedModel
from pgmwn_fast.ops import backends
from pgmwn_fast.pipeline.result import TrainResult
from pgmwn_fast.pipeline.stages import examples_of
from pgmwn_fast.pipeline.warm_start import WarmStart
from pgmwn_fast.training.hardware import return_freed_memory

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Trained:
    """What all ranks have when the last stage has ended."""

    config: TrainConfig
    splits: Splits
    model: TrainedModel
    job: CategorizeJob
    start: WarmStart
    audit: Audit
    progress: dict[str, Any]


def finish(trained: Trained) -> TrainResult:
    model, job, splits = trained.model, trained.job, trained.splits
    data, rows, predictor = splits.data.catalogue, splits.training_rows, Predictor(model)
    return_freed_memory()
    if job.recipe.ngram_weight:
        add_ngrams(
            model, job, examples_of(splits.data).select(rows), splits.names, trained.audit.weights[rows]
        )
    return_freed_memory()
    valid = calibrate(predictor, splits.valid)
    test = _evaluate(predictor, splits.test, splits.test.tokens) if splits.test else None
    model.record = trained.start.record_after(splits, model.card.categories, job.objective.history)
    if data.unlabelled:
        logger.info("Suggesting labels for the %d rows that have none.", len(data.unlabelled))
    suggestions = predictor.answers(data.unlabelled.texts if data.unlabelled else Texts([]))
    metrics = {
        "test": test.metrics if test else None,
        "valid": valid.metrics if valid else None,
        "automatic_acceptance": _automatic_acceptance(valid or test, test or valid),
        "rows": {"read": data.rows_read, "used": len(data), "skipped": data.rows_read - len(data)},
        "categories": len(model.card.categories),
        "backends": backends(job.device),
        "device": job.device.type,
        "ranks": job.ranks.count,
        "precision": str(model.classifier.precision or torch.float32).removeprefix("torch."),
        **trained.progress,
        "settings": trained.config.settings(),
    }
    return TrainResult(trained.config, splits, predictor, valid, test, trained.audit, suggestions, metrics)


def add_ngrams(
    model: TrainedModel, job: CategorizeJob, training: Examples, names: Tokens, weights: np.ndarray
) -> None:
    """Fits the model's n-gram SVM. Rows count by their `weights`, and each category's name is one more row."""
    from pgmwn_fast.methods.ngram_fitting import fit_ngrams  # scikit-learn would delay the first step

    rivals, categories = job.objective.history.likeliest_categories(training.targets), np.arange(len(names))
    model.ngrams = fit_ngrams(
        training.tokens.followed_by(names),
        np.concatenate([training.targets, categories]),
        np.concatenate([weights, np.ones(len(categories))]),
        np.concatenate([rivals, categories[:, None].repeat(rivals.shape[1], axis=1)]),
        job.seed,
    )
    model.card = replace(model.card, ngram_weight=job.recipe.ngram_weight)
    model.classifier.head.shift.zero_()  # the n-gram model's balanced classes favour the tail already


def calibrate(predictor: Predictor, valid: Split) -> Evaluation | None:
    """Sets the model's temperature and confidence limits, and scores it, from one pass of the encoder."""
    if not valid:
        return None
    model, encoded = predictor.model, predictor.encode(valid.tokens)
    model.card = replace(model.card, temperature=fit_temperature(predictor, encoded, valid.targets))
    evaluation = _evaluate(predictor, valid, encoded)
    model.card = replace(model.card, confidence_limits=confidence_limits(evaluation.predictions))
    return evaluation


def _evaluate(predictor: Predictor, split: Split, prepared: Rows) -> Evaluation:
    gains = label_gains(predictor.card.categories) if split.catalogue.queries else None
    return evaluate(predictor, split.catalogue, split.targets, gains, prepared)


def _automatic_acceptance(
    chosen_on: Evaluation | None, tried_on: Evaluation | None
) -> list[dict[str, Any]] | None:
    if chosen_on is None or tried_on is None:
        return None
    limits = confidence_limits(chosen_on.predictions)
    return [acceptance(min_confidence(limits, wanted), wanted, tried_on.predictions) for wanted in PRECISIONS]
