"""From a trained classifier to a run's results. Only the first rank does this."""

from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch

from pgmwn_fast.data.catalogue import Catalogue
from pgmwn_fast.data.relevance import label_gains
from pgmwn_fast.data.tokens import Tokens
from pgmwn_fast.methods.categorize import CategorizeJob, Examples
from pgmwn_fast.models.saved import TrainedModel
from pgmwn_fast.ops import backends
from pgmwn_fast.report.acceptance import PRECISIONS, acceptance, confidence_limits, min_confidence
from pgmwn_fast.report.audit import Audit
from pgmwn_fast.report.findings import Findings, HeldOut
from pgmwn_fast.settings import Settings
from pgmwn_fast.tasks.decision import add_ngrams, calibrate
from pgmwn_fast.tasks.ensemble import Ensemble
from pgmwn_fast.tasks.run import Run
from pgmwn_fast.tasks.scoring import score_catalogue, suggest_labels
from pgmwn_fast.tasks.warm_start import Start
from pgmwn_fast.training.hardware import return_freed_memory


@dataclass(frozen=True)
class Trained:
    model: TrainedModel
    job: CategorizeJob
    start: Start
    settings: Settings
    data: Catalogue
    valid: Catalogue
    test: Catalogue | None
    training_rows: np.ndarray
    parts: dict[str, Examples]
    """By the option that gives such rows."""
    names: Tokens
    audit: Audit
    progress: dict[str, Any]


def finish(trained: Trained) -> Run:
    model, job, data, parts = trained.model, trained.job, trained.data, trained.parts
    rows, categories, device = trained.training_rows, model.card.categories, job.device
    return_freed_memory()
    if job.recipe.ngram_weight:
        add_ngrams(model, job, parts["--data"].select(rows), trained.names, trained.audit.weights[rows])
    return_freed_memory()
    calibrate(model, parts["--valid"])
    on_test = _predict(model, "test", trained.test, parts.get("--test"))
    on_valid = _predict(model, "validation", trained.valid, parts["--valid"])
    if on_valid:
        model.card = replace(model.card, confidence_limits=confidence_limits(on_valid.predictions))
    model.record = trained.start.record_after(data, rows, categories, job.objective.history)
    metrics = {
        **_held_out_metrics(on_test, on_valid),
        "rows": {"read": data.rows_read, "used": len(data), "skipped": data.rows_read - len(data)},
        "categories": len(categories),
        "backends": backends(device),
        "device": device.type,
        "ranks": job.ranks.count,
        "precision": str(model.classifier.precision or torch.float32).removeprefix("torch."),
        **trained.progress,
        "settings": asdict(trained.settings),
    }
    findings = Findings(data, parts["--data"].targets, rows, categories, trained.audit, on_test or on_valid)
    return Run(model, metrics, findings, suggest_labels(model, data.unlabelled))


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
