"""Runs methods and seeds one after another, and remembers each finished run."""

import json
import logging
import time
from collections.abc import Callable, Sequence
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pgmwn_fast.config import TrainConfig
from pgmwn_fast.data.catalogue import Catalogue
from pgmwn_fast.data.io.outputs import output_file
from pgmwn_fast.data.labels import category_indices, category_names
from pgmwn_fast.data.splitting import Inputs
from pgmwn_fast.errors import UserError
from pgmwn_fast.inference.metrics import classification_metrics
from pgmwn_fast.inference.new_rows import LongTail, Sample
from pgmwn_fast.inference.predictor import hide
from pgmwn_fast.methods.svm_baseline import svm_candidates, svm_scores
from pgmwn_fast.models.saved import FORMAT_VERSION
from pgmwn_fast.pipeline.digests import digest
from pgmwn_fast.pipeline.fitting import fit

SVM = "tf-idf svm"

Metrics = dict[str, Any]

logger = logging.getLogger(__name__)


def run_comparison(inputs: Inputs, configs: Sequence[TrainConfig], folder: Path) -> dict[str, list[Metrics]]:
    """Returns the metrics of each seed, by method and with the SVM's first. A seed gives all the same split."""
    seeds = sorted({config.seed for config in configs})
    if not all(inputs.split(seed).test for seed in seeds):
        raise UserError("there are no test rows to compare on: give --test")
    data_key = digest((version("pgmwn_fast"), FORMAT_VERSION, inputs))

    def remembered(name: str, seed: int, settings: object, run: Callable[[], Metrics]) -> Metrics:
        # Other data or settings give another file name, so an old result is neither reused nor replaced.
        stem = name.replace(":", "_").replace(" ", "_")
        path = folder / f"{stem}-{seed}-{digest((data_key, settings))}.json"
        if not path.exists():
            logger.info("Running %s with seed %d.", name, seed)
            with output_file(path, overwrite=False) as staged:
                started = time.perf_counter()
                metrics = run() | {"seconds": time.perf_counter() - started}
                staged.write_text(json.dumps(metrics, indent=2), encoding="utf-8")
        return json.loads(path.read_text(encoding="utf-8"))

    results = {SVM: [remembered(SVM, seed, None, partial(_svm_metrics, inputs, seed)) for seed in seeds]}
    for config in configs:
        metrics = remembered(config.method, config.seed, config.settings(), partial(_metrics, config, inputs))
        results.setdefault(config.method, []).append(metrics)
    return results


def _metrics(config: TrainConfig, inputs: Inputs) -> Metrics:
    return fit(config, inputs).metrics


def _svm_metrics(inputs: Inputs, seed: int) -> Metrics:
    """Scores the SVM that has the best validation macro-F1. It learns from the same rows as the methods do."""
    partition, names = inputs.split(seed), category_names(inputs.data.labels)
    targets, test = category_indices(inputs.data.labels, names), inputs.final_test(partition)

    def score(model: Any, part: Catalogue | None) -> dict[str, float]:
        if not part:
            return {"macro_f1": 0.0}
        sample = Sample.of(category_indices(part.labels, names))
        if len(inputs.held_out_rows(part)) and not part.queries:
            sample = LongTail.of(inputs.data, targets).sample(sample.targets)
        chosen = hide(torch.from_numpy(svm_scores(model, part)[sample.rows]), sample.hidden).argmax(1)
        return classification_metrics(sample.targets, chosen.numpy(), sample.weights)

    rows, held_out = partition.training_rows, inputs.held_out_rows(partition.valid)
    candidates = svm_candidates(inputs.data.select(rows), targets[rows], seed)
    best = max(candidates, key=lambda model: score(model, partition.valid)["macro_f1"])
    if len(held_out) and not len(inputs.held_out_rows(test)):
        rows = np.union1d(rows, held_out)
        best.fit(inputs.data.select(rows), targets[rows])
    svm = best[-1]
    return {"test": score(best, test), "settings": {"cost": svm.C, "class_weight": svm.class_weight}}
