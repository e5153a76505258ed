"""Algorithm 1 from end to end: labelled titles in; a model, its metrics and a label audit out."""

import logging
import sys
import zlib
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pgmwn_fast.data.catalogue import Catalogue, category_names
from pgmwn_fast.data.relevance import label_gains
from pgmwn_fast.data.splitting import Inputs
from pgmwn_fast.data.tokens import ID_MASK, Tokens
from pgmwn_fast.errors import UserError
from pgmwn_fast.models.classifier import Classifier
from pgmwn_fast.models.heads import HEADS
from pgmwn_fast.models.languages import choose_encoder, warn_if_unreadable
from pgmwn_fast.models.loading import load_encoder
from pgmwn_fast.models.saved import ModelCard, TrainedModel
from pgmwn_fast.ops import backends, verify_kernels
from pgmwn_fast.report.acceptance import PRECISIONS, acceptance, confidence_limits, min_confidence
from pgmwn_fast.report.findings import Findings, HeldOut
from pgmwn_fast.settings import Settings
from pgmwn_fast.tasks.categorize import CategorizeJob, Examples, RetrainJob
from pgmwn_fast.tasks.decision import add_ngrams, calibrate
from pgmwn_fast.tasks.ensemble import Ensemble
from pgmwn_fast.tasks.run import Run
from pgmwn_fast.tasks.scoring import audit_labels, score, score_catalogue, suggest_labels, to_examples
from pgmwn_fast.tasks.simcse import SimCSEJob
from pgmwn_fast.tasks.stages import Stage, Validation
from pgmwn_fast.tasks.warm_start import ContinuedJob, Start
from pgmwn_fast.training.checkpoints import Checkpoints
from pgmwn_fast.training.hardware import choose_device, mixed_precision
from pgmwn_fast.training.loop import Job

_FEW_VALIDATION_ROWS = 100
_CHECKED_WEIGHTS = 2**16  # per parameter: all of a multilingual encoder would take a second

logger = logging.getLogger(__name__)


def fit(inputs: Inputs, settings: Settings, checkpoint_folder: Path | None = None) -> Run:
    """With a `checkpoint_folder`, training goes on from what that holds, and saves its progress there."""
    data, device = inputs.data, choose_device(settings.device)
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        start = Start.of(settings, data, device)
        settings = replace(settings, encoder=_encoder_name(settings, data))
        training_rows, valid, test = inputs.split(start.split_seed, start.trained_families)
        start.warn_of_trained_rows("--valid", inputs.valid)
        start.warn_of_trained_rows("--test", inputs.test)
        torch.default_generator.manual_seed(settings.seed)
        model = _initial_model(data, settings, device, start)
        parts = _tokenized(model, inputs, valid, test)
        names = model.tokenize(model.category_texts())
        training = parts["--data"].select(training_rows)
        if len(untrained := np.setdiff1d(np.arange(len(names)), training.targets)):
            label = model.card.categories[untrained[0]]
            raise UserError(f"the column 'split' marks no row with the label {label!r} as train")
        checkpoints = None
        if checkpoint_folder is not None:
            checkpoints = Checkpoints(
                checkpoint_folder, settings.checkpoint_seconds, _origin(model, training)
            )
        token_ids = np.concatenate([names.ids, *(part.tokens.ids for part in parts.values())])
        if start.model is not None:
            start.place_new_categories(model, training, names)
        model.classifier.encoder.train_only_tokens(np.flatnonzero(np.bincount(token_ids & ID_MASK)))
        _describe_split(len(training_rows), len(names), parts["--valid"])

        _run_simcse(model, [data.titles[row] for row in training_rows], settings, checkpoints)
        trusted = _known_labels_only(parts.get("--meta-data"), len(names))
        job = (
            CategorizeJob(model.classifier, training, names, settings, trusted)
            if start.model is None
            else ContinuedJob(start, model, data, training_rows, training, names, settings, trusted)
        )
        validation = _validation(model, names, parts["--valid"], settings)
        progress = Stage(job, job.planned_steps, settings, checkpoints, validation).run()
        if settings.recipe.retrain_classifier:
            retraining = RetrainJob(model.classifier, training, names, settings)
            Stage(retraining, _steps_in(1, retraining, settings), settings, checkpoints).run()
    model.classifier.encoder.accept_all_tokens()
    audit = audit_labels(model, job, parts["--data"], training_rows)
    if settings.recipe.ngram_weight:
        add_ngrams(model, job, training, names, audit.weights[training_rows])
    calibrate(model, parts["--valid"])

    on_test = _predict(model, "test", test, parts.get("--test"))
    on_valid = _predict(model, "validation", valid, parts["--valid"])
    if on_valid:
        model.card = replace(model.card, confidence_limits=confidence_limits(on_valid.predictions))
    model.record = start.record_after(data, training_rows, model.card.categories, job.objective.history)
    metrics = {
        **_held_out_metrics(on_test, on_valid),
        "rows": {"read": data.rows_read, "used": len(data), "skipped": data.rows_read - len(data)},
        "categories": len(names),
        "backends": backends(device),
        "device": device.type,
        "precision": str(model.classifier.precision or torch.float32).removeprefix("torch."),
        **progress,
        "settings": asdict(settings),
    }
    targets, categories = parts["--data"].targets, model.card.categories
    findings = Findings(data, targets, training_rows, categories, audit, on_test or on_valid)
    return Run(model, metrics, findings, suggest_labels(model, data.unlabelled))


def _encoder_name(settings: Settings, data: Catalogue) -> str:
    if settings.init_from is None:
        return settings.encoder or choose_encoder(data.titles, data.locales)
    if settings.encoder:  # as in the earlier run's settings.toml
        logger.info("The encoder is that of --init-from, and not %s.", settings.encoder)
    return str(Path(settings.init_from, "encoder"))


def _initial_model(data: Catalogue, settings: Settings, device: torch.device, start: Start) -> TrainedModel:
    recipe, categories = settings.recipe, category_names(data.labels)
    if len(categories) < 2:
        raise UserError(f"training needs at least 2 categories, and every row is labelled {categories[0]!r}")
    assert settings.encoder is not None
    if start.model is None:
        encoder, tokenizer = load_encoder(settings.encoder, recipe.pooling)
        classifier = Classifier(encoder, HEADS[recipe.head](len(categories), encoder.width)).to(device)
        max_tokens = recipe.max_tokens
    else:
        earlier = start.model_for(data, categories)
        classifier, tokenizer, max_tokens = earlier.classifier, earlier.tokenizer, earlier.card.max_tokens
    warn_if_unreadable(settings.encoder, tokenizer, data.titles)
    if settings.amp:
        classifier.precision = mixed_precision(device)
        if classifier.precision is None:
            logger.info(
                "This processor has no bfloat16 instructions, so --amp uses float32, which is faster here."
            )
    for message in verify_kernels(device):
        logger.warning(message)
    max_tokens = min(settings.max_tokens or max_tokens, classifier.encoder.max_tokens)
    card = ModelCard(recipe.head, recipe.pooling, max_tokens, data.reading, categories)
    return TrainedModel(classifier, tokenizer, card)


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


def _origin(model: TrainedModel, training: Examples) -> str:
    """Changes with the pretrained encoder's weights or tokenizer."""
    checksum = zlib.crc32(training.tokens.ids.data)
    for parameter in model.classifier.encoder.parameters():
        start = parameter.detach().flatten()[:_CHECKED_WEIGHTS]
        checksum = zlib.crc32(start.cpu().numpy().data, checksum)
    return f"{checksum:08x}"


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
    model: TrainedModel, titles: list[str], settings: Settings, checkpoints: Checkpoints | None
) -> None:
    if settings.simcse_steps == 0 or not (settings.simcse_steps or settings.recipe.simcse_epochs):
        return
    texts = list(dict.fromkeys([*titles, *model.card.categories]))  # a repeat would be its own negative
    job = SimCSEJob(model.classifier, model.tokenize(texts), settings)
    steps = settings.simcse_steps or _steps_in(settings.recipe.simcse_epochs, job, settings)
    Stage(job, steps, settings, checkpoints).run()


def _steps_in(epochs: int, job: Job, settings: Settings) -> int:
    return min(epochs * job.steps_per_epoch, settings.max_steps or sys.maxsize)


def _validation(model: TrainedModel, names: Tokens, valid: Examples, settings: Settings) -> Validation:
    def score_epoch() -> dict[str, float] | None:
        if settings.recipe.live_categories:
            model.classifier.encode_names(names)
        return score(model, valid)

    return Validation(score_epoch, chooses_epoch=len(valid.targets) >= _FEW_VALIDATION_ROWS)


def _predict(
    model: TrainedModel, name: str, part: Catalogue | None, examples: Examples | None
) -> HeldOut | None:
    if not part or examples is None:
        return None
    gains = label_gains(model.card.categories) if part.queries else None
    return HeldOut(name, part, *score_catalogue(Ensemble([model]), part, examples.targets, gains))


def _held_out_metrics(on_test: HeldOut | None, on_valid: HeldOut | None) -> dict[str, Any]:
    found = [part.predictions for part in (on_valid, on_test) if part]
    limits = confidence_limits(found[0]) if found else {}
    return {
        "test": on_test and on_test.metrics,
        "valid": on_valid and on_valid.metrics,
        "automatic_acceptance": [
            acceptance(min_confidence(limits, wanted), wanted, found[-1]) for wanted in PRECISIONS
        ]
        if found
        else None,
    }
