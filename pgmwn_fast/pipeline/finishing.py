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
from pgmwn_fast.inference.acceptance import PRECISIONS, Limits, acceptance, confidence_limits, min_confidence
from pgmwn_fast.inference.back_off import CategoryTree, fit_parent_limits
from pgmwn_fast.inference.calibration import fit_temperature
from pgmwn_fast.inference.evaluation import Evaluation, evaluate, evaluate_held_out, with_intervals
from pgmwn_fast.inference.new_rows import LongTail, Sample
from pgmwn_fast.inference.predictor import Predictor, Rows
from pgmwn_fast.inference.shortcut import fit_shortcut
from pgmwn_fast.methods.audit import Audit
from pgmwn_fast.methods.categorize import Examples
from pgmwn_fast.methods.history import PastVisits
from pgmwn_fast.models.saved import TrainedModel
from pgmwn_fast.ops import backends
from pgmwn_fast.pipeline.relabelling import Relabelling
from pgmwn_fast.pipeline.result import TrainResult
from pgmwn_fast.pipeline.stages import examples_of
from pgmwn_fast.pipeline.survey import Candidates
from pgmwn_fast.training.hardware import return_freed_memory

_ROWS_FOR_PARENT_LIMITS = 20_000
_GIVEN_UP_WEIGHT = 0.1
_NOISY_SHARE = 1 / 8  # of such rows. Clean catalogues have fewer, and theirs are hard rather than wrong
_FACTOR_WITH_DETAILS = 2  # on the n-gram model's weight, since it then knows more than the encoder

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Trained:
    """What all ranks have when the last stage has ended."""

    config: TrainConfig
    splits: Splits
    model: TrainedModel
    audit: Audit
    past: PastVisits
    """Of every row of `splits.data`, under its given label."""
    weights: np.ndarray
    """Of every row under the label that it was trained with."""
    relabelling: Relabelling | None
    candidates: Candidates | None
    ranks: int
    progress: dict[str, Any]


def finish(trained: Trained) -> TrainResult:
    """Calibrates and scores the model as it was before it learned the held-out rows, and then completes it."""
    model, splits = trained.model, trained.splits
    data, predictor, change = splits.data.catalogue, Predictor(model), model.held_out_change
    tail = None
    if change is not None:
        tail = LongTail.of(data, splits.data.targets)
        change.undo(model.classifier)
    audit = complete(trained, splits.training_rows)
    drawn = trained.relabelling.drawn if trained.relabelling else None
    valid, test = true_valid, true_test = score_unseen(predictor, drawn or splits, tail)
    if drawn is not None:  # those were scores against stand-ins for the true labels
        valid, test = (
            _evaluate(predictor, part, part.tokens, tail) if part and found else None
            for part, found in ((splits.valid, true_valid), (splits.test, true_test))
        )
    estimated_on = drawn and (true_test or true_valid)
    if change is not None:
        change.apply(model.classifier)
        audit = complete(trained, splits.learned_rows)
    if splits.test and not splits.test.is_held_out:
        test = true_test = _evaluate(predictor, splits.test, splits.test.tokens, tail)
    if data.unlabelled:
        logger.info("Suggesting labels for the %d rows that have none.", len(data.unlabelled))
    suggestions = predictor.answers(data.unlabelled.texts if data.unlabelled else Texts([]))
    device, calibrated_on = model.classifier.device, true_test if splits.test_includes_valid else true_valid
    metrics = {
        "test": test.metrics if test else None,
        "valid": valid.metrics if valid else None,
        "new_rows": tail and _new_rows(splits, tail, {"test": test, "valid": valid}),
        "automatic_acceptance": _automatic_acceptance(calibrated_on or true_test, true_test or true_valid),
        "label_model": trained.relabelling.summary if trained.relabelling else None,
        "estimated_true_accuracy": estimated_on.metrics["micro_accuracy"] if estimated_on else None,
        "rows": {"read": data.rows_read, "used": len(data), "skipped": data.rows_read - len(data)},
        "categories": len(model.card.categories),
        "backends": backends(device),
        "device": device.type,
        "ranks": trained.ranks,
        "precision": str(model.classifier.precision or torch.float32).removeprefix("torch."),
        **trained.progress,
        "settings": trained.config.settings(),
    }
    return TrainResult(
        trained.config,
        splits,
        predictor,
        valid,
        test,
        audit,
        trained.past.categories,
        trained.relabelling,
        trained.candidates,
        suggestions,
        metrics,
    )


def complete(trained: Trained, rows: np.ndarray) -> Audit:
    """Gives the model an n-gram model of these `rows`, if its recipe has one. Returns the audit with its opinion."""
    model, recipe, audit = trained.model, trained.config.chosen_recipe, trained.audit
    weight = recipe.ngram_weight * (_FACTOR_WITH_DETAILS if model.card.reading.detail_columns else 1)
    model.ngrams = None
    return_freed_memory()
    if weight:
        splits = trained.relabelling.likeliest if trained.relabelling else trained.splits
        examples, past = examples_of(splits.data).select(rows), trained.past.select(rows)
        weights, labels = trained.weights[rows], examples.targets
        if recipe.soft_labels and not model.card.reading.detail_columns:  # the network has not read those
            examples, weights = _with_suggestions(examples, weights, audit.suggestions[rows], past)
        tree = CategoryTree(model.card.categories, model.card.reading) if recipe.parents else None
        scores = add_ngrams(model, examples, splits.names, weights, past, trained.config.seed, tree, labels)
        model.card = replace(model.card, ngram_weight=weight)
        # Its opinion helps where many labels are scattered. Those that are wrong in groups it would vouch for.
        if (examples.targets != labels).any() and not trained.relabelling:
            audit = audit.with_second_opinion(rows, scores)
    return_freed_memory()
    return audit


def _with_suggestions(
    examples: Examples, weights: np.ndarray, suggestions: np.ndarray, past: PastVisits
) -> tuple[Examples, np.ndarray]:
    """Replaces the labels that have lost their weight, as soft labels do in the network from a row's second visit."""
    gives_way = (weights < _GIVEN_UP_WEIGHT) & (past.visits > 1) & (suggestions != examples.targets)
    if gives_way.mean() < _NOISY_SHARE:
        return examples, weights
    targets = np.where(gives_way, suggestions, examples.targets)
    return examples._replace(targets=targets), np.where(gives_way, 1 - weights, weights)


def add_ngrams(
    model: TrainedModel,
    training: Examples,
    names: Tokens,
    weights: np.ndarray,
    past: PastVisits,
    seed: int,
    tree: CategoryTree | None = None,
    labels: np.ndarray | None = None,
) -> np.ndarray:
    """Fits the model's n-gram SVM. Rows count by their `weights`, and each category's name is one more row.

    Returns the rows' left-out scores for their `labels`, as `fit_ngrams` does.
    """
    from pgmwn_fast.methods.ngram_fitting import fit_ngrams  # scikit-learn would delay the first step

    rivals, categories = past.likeliest_categories(training.targets), np.arange(len(names))
    model.ngrams, scores = fit_ngrams(
        training.tokens.followed_by(names),
        np.concatenate([training.targets, categories]),
        np.concatenate([weights, np.ones(len(categories))]),
        np.concatenate([rivals, categories[:, None].repeat(rivals.shape[1], axis=1)]),
        seed,
        tree.chains if tree else None,
        None if labels is None else np.concatenate([labels, categories]),
    )
    model.classifier.head.shift.zero_()  # the n-gram model's balanced classes favour the tail already
    return scores[: len(weights)]


def score_unseen(
    predictor: Predictor, splits: Splits, tail: LongTail | None
) -> tuple[Evaluation | None, Evaluation | None]:
    """Calibrates, and scores the validation rows and any held-out test rows."""
    valid, test = splits.valid, splits.test
    if test and splits.test_includes_valid:
        on_test = calibrate(predictor, test, tail)
        return _evaluate(predictor, valid, valid.tokens, tail), on_test
    on_valid = calibrate(predictor, valid, tail)
    return on_valid, _evaluate(predictor, test, test.tokens, tail) if test and test.is_held_out else None


def calibrate(predictor: Predictor, split: Split, tail: LongTail | None) -> Evaluation | None:
    """Sets the model's temperature, confidence limits and shortcut, and scores it, from one pass of the encoder."""
    if not split:
        return None
    model, encoded = predictor.model, predictor.encode(split.tokens)
    is_estimate = split.is_held_out and not split.catalogue.queries
    sample = tail.sample(split.targets) if tail and is_estimate else Sample.of(split.targets)
    model.card = replace(model.card, temperature=fit_temperature(predictor, encoded, sample))
    evaluation = _evaluate(predictor, split, encoded, tail)
    model.card = replace(model.card, confidence_limits=confidence_limits(evaluation.expected))
    shortcut = fit_shortcut(predictor, encoded, sample)
    if shortcut is not None:
        limits = _parent_limits(Predictor(model, shortcut), split, encoded, sample)
        shortcut = replace(shortcut, parent_limits=limits)
    limits = _parent_limits(predictor, split, encoded, sample)
    model.card = replace(model.card, shortcut=shortcut, parent_limits=limits)
    return evaluation


def _parent_limits(predictor: Predictor, split: Split, encoded: Rows, sample: Sample) -> Limits:
    categories, tree = predictor.card.categories, predictor.tree
    if not tree.parents:
        return {}
    sample = sample.at_most(_ROWS_FOR_PARENT_LIMITS)
    # A row of a category that the model lacks can still be given the right parent.
    labels = [
        categories[target] if target < len(categories) else split.catalogue.labels[row]
        for row, target in zip(sample.rows.tolist(), split.targets[sample.rows].tolist(), strict=True)
    ]
    found = sample.for_limits(sample.predictions(predictor, encoded))
    probabilities = (predictor.softmax(logits).cpu() for _, logits in sample.logits(predictor, encoded))
    return fit_parent_limits(
        tree, probabilities, labels, found.is_right, found.counts, predictor.confidence_limits
    )


def _evaluate(predictor: Predictor, split: Split, prepared: Rows, tail: LongTail | None) -> Evaluation:
    data, tail = split.catalogue, tail if split.is_held_out else None
    if tail and not data.queries:
        return evaluate_held_out(predictor, data, split.targets, prepared, tail)
    gains = label_gains(predictor.card.categories) if data.queries else None
    evaluation = evaluate(predictor, data, split.targets, gains, prepared)
    return with_intervals(evaluation, tail) if tail else evaluation


def _new_rows(splits: Splits, tail: LongTail, parts: dict[str, Evaluation | None]) -> dict[str, Any]:
    held_out = {name: part for name, part in parts.items() if part and part.estimate}
    return {
        "unseen_category_share": tail.unseen_share,
        "seen_once_category_share": tail.seen_once_share,
        "held_out_rows": len(splits.held_out_rows),
        "test_includes_valid": splits.test_includes_valid,
        "intervals": {name: part.estimate and part.estimate.intervals for name, part in held_out.items()},
    }


def _automatic_acceptance(
    chosen_on: Evaluation | None, tried_on: Evaluation | None
) -> list[dict[str, Any]] | None:
    if chosen_on is None or tried_on is None:
        return None
    limits = confidence_limits(chosen_on.expected)
    return [acceptance(min_confidence(limits, wanted), wanted, tried_on.expected) for wanted in PRECISIONS]
