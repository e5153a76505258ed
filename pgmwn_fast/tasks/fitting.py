"""Algorithm 1 from end to end: labelled titles in; a model, its metrics and a label audit out."""

import logging
import sys
from copy import deepcopy
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch

from pgmwn_fast.data.catalogue import Catalogue, category_names
from pgmwn_fast.data.splitting import Inputs
from pgmwn_fast.data.tokens import Tokens
from pgmwn_fast.errors import UserError
from pgmwn_fast.models.classifier import Classifier
from pgmwn_fast.models.heads import HEADS
from pgmwn_fast.models.languages import choose_encoder, warn_if_unreadable
from pgmwn_fast.models.loading import load_encoder
from pgmwn_fast.models.saved import ModelCard, TrainedModel
from pgmwn_fast.ops import backends, verify_kernels
from pgmwn_fast.report.audit import Audit
from pgmwn_fast.settings import Settings
from pgmwn_fast.tasks.categorize import CategorizeJob, Examples, RetrainJob
from pgmwn_fast.tasks.decision import fit_decision
from pgmwn_fast.tasks.scoring import audit_labels, score, to_examples
from pgmwn_fast.tasks.simcse import SimCSEJob
from pgmwn_fast.training.hardware import choose_device, mixed_precision
from pgmwn_fast.training.loop import Job, Loop

_FEW_VALIDATION_ROWS = 100

logger = logging.getLogger(__name__)


@dataclass
class Run:
    model: TrainedModel
    metrics: dict[str, Any]
    audit: Audit


def fit(inputs: Inputs, settings: Settings) -> Run:
    data, recipe, device = inputs.data, settings.recipe, choose_device(settings.device)
    settings = replace(settings, encoder=settings.encoder or choose_encoder(data.titles))
    training_rows, valid, test = inputs.split(settings.seed)
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(settings.seed)
        model = _untrained_model(data, settings, device)
        given = {"--data": data, "--valid": valid, "--test": test, "--meta-data": inputs.trusted}
        parts = {name: to_examples(model, part, name) for name, part in given.items() if part is not None}
        names = model.tokenize(data.category_texts(model.card.categories))
        training = parts["--data"].select(training_rows)
        used_tokens = [np.unique(tokens.ids) for tokens in (names, *(part.tokens for part in parts.values()))]
        model.classifier.encoder.train_only_tokens(np.concatenate(used_tokens))
        _describe_split(len(training_rows), len(names), parts["--valid"])

        _run_simcse(model, [data.titles[row] for row in training_rows], settings)
        trusted = _known_labels_only(parts.get("--meta-data"), len(names))
        job = CategorizeJob(model.classifier, training, names, settings, trusted)
        progress = _run_epochs(model, job, names, parts["--valid"], settings)
        if recipe.retrain_classifier:
            _run_stage(RetrainJob(model.classifier, training, names, settings), settings, epochs=1)
    model.classifier.encoder.accept_all_tokens()
    fit_decision(model, job, training, parts["--valid"])

    metrics = {
        "test": score(model, parts.get("--test")),
        "valid": score(model, parts["--valid"]),
        "rows": {"read": data.rows_read, "used": len(data), "skipped": data.rows_read - len(data)},
        "categories": len(names),
        "backends": backends(device),
        "device": device.type,
        "precision": str(model.classifier.precision or torch.float32).removeprefix("torch."),
        **progress,
        "settings": asdict(settings),
    }
    return Run(model, metrics, audit_labels(model, job, parts["--data"], training_rows))


def _untrained_model(data: Catalogue, settings: Settings, device: torch.device) -> TrainedModel:
    recipe, categories = settings.recipe, category_names(data.labels)
    if len(categories) < 2:
        raise UserError(f"training needs at least 2 categories, and every row is labelled {categories[0]!r}")
    assert settings.encoder is not None
    encoder, tokenizer = load_encoder(settings.encoder, recipe.pooling)
    warn_if_unreadable(settings.encoder, tokenizer, data.titles)
    classifier = Classifier(encoder, HEADS[recipe.head](len(categories), encoder.width)).to(device)
    if settings.amp:
        classifier.precision = mixed_precision(device)
        if classifier.precision is None:
            logger.info(
                "This processor has no bfloat16 instructions, so --amp uses float32, which is faster here."
            )
    for message in verify_kernels(device):
        logger.warning(message)
    max_tokens = min(settings.max_tokens, encoder.max_tokens)
    card = ModelCard(recipe.head, recipe.pooling, max_tokens, data.reading, categories)
    return TrainedModel(classifier, tokenizer, card)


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


def _run_simcse(model: TrainedModel, titles: list[str], settings: Settings) -> None:
    if settings.simcse_steps == 0 or not (settings.simcse_steps or settings.recipe.simcse_epochs):
        return
    texts = list(dict.fromkeys([*titles, *model.card.categories]))  # a repeat would be its own negative
    job = SimCSEJob(model.classifier, model.tokenize(texts), settings)
    _run_stage(job, settings, settings.recipe.simcse_epochs, settings.simcse_steps)


def _run_stage(job: Job, settings: Settings, epochs: int, steps: int | None = None) -> None:
    steps = steps or min(epochs * job.steps_per_epoch, settings.max_steps or sys.maxsize)
    with Loop(job, steps, settings.show_progress) as loop:
        loop.run(steps)


def _run_epochs(
    model: TrainedModel, job: CategorizeJob, names: Tokens, valid: Examples, settings: Settings
) -> dict[str, Any]:
    """Leaves the model, the weight net and the rows' history as they were after the best epoch."""
    epochs: list[dict[str, Any]] = []
    best, best_states = 0, []
    with Loop(job, settings.training_steps(job.steps_per_epoch), settings.show_progress) as loop:
        while job.state.step < loop.steps and len(epochs) - 1 - best < settings.recipe.patience:
            loss = loop.run(job.steps_per_epoch)
            if settings.recipe.live_categories:
                model.classifier.encode_names(names)
            metrics = score(model, valid)
            epochs.append({"step": job.state.step, "loss": loss, "valid": metrics})
            if metrics is not None:
                loop.progress.set_postfix(epoch=len(epochs), valid_macro_f1=f"{metrics['macro_f1']:.3f}")
            is_trusted = metrics is not None and len(valid.targets) >= _FEW_VALIDATION_ROWS
            if not is_trusted or epochs[-1]["valid"]["macro_f1"] >= epochs[best]["valid"]["macro_f1"]:
                best = len(epochs) - 1
                best_states = [deepcopy(module.state_dict()) for module in job.state.modules]
    for module, state in zip(job.state.modules, best_states, strict=True):
        module.load_state_dict(state)
    return {
        "train_steps": job.state.step,
        "train_seconds": loop.seconds,
        "cuda_graphs": loop.runner.use_graphs,
        "best_epoch": best + 1,
        "epochs": epochs,
    }
