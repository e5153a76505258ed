"""Runs methods and seeds one after another, and remembers each finished run."""

import json
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from pgmwn_fast.data.splitting import Inputs
from pgmwn_fast.errors import UserError
from pgmwn_fast.report.digests import digest
from pgmwn_fast.report.outputs import output_file
from pgmwn_fast.settings import Settings
from pgmwn_fast.tasks.fitting import fit
from pgmwn_fast.tasks.svm_baseline import svm_metrics

SVM = "tf-idf svm"

logger = logging.getLogger(__name__)


def run_comparison(
    inputs: Inputs, plan: Mapping[str, Sequence[Settings]], seeds: Sequence[int], folder: Path
) -> dict[str, list[dict[str, Any]]]:
    """Per method, each seed's metrics. A seed gives every method the same split."""
    if not all(inputs.split(seed)[2] for seed in seeds):
        raise UserError("there are no test rows to compare on: give --test")
    data_key = digest((version("pgmwn_fast"), inputs))

    def remembered(
        name: str, seed: int, settings: object, run: Callable[[], dict[str, Any]]
    ) -> dict[str, Any]:
        # Other data or settings give another file name, so an old result is neither reused nor replaced.
        path = (
            folder / f"{name.replace(':', '_').replace(' ', '_')}-{seed}-{digest((data_key, settings))}.json"
        )
        if not path.exists():
            logger.info("Running %s with seed %d.", name, seed)
            with output_file(path, overwrite=False) as staged:
                started = time.perf_counter()
                metrics = run() | {"seconds": time.perf_counter() - started}
                staged.write_text(json.dumps(metrics, indent=2), encoding="utf-8")
        return json.loads(path.read_text(encoding="utf-8"))

    results = {SVM: [remembered(SVM, seed, None, partial(svm_metrics, inputs, seed)) for seed in seeds]}
    for method, runs in plan.items():
        results[method] = [
            remembered(method, run.seed, run, partial(_fit_metrics, inputs, run)) for run in runs
        ]
    return results


def _fit_metrics(inputs: Inputs, settings: Settings) -> dict[str, Any]:
    return fit(inputs, settings).metrics
