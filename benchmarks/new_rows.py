"""Sets a run's reported scores beside those on rows that it never had, and measures what the held-out rows add.

python -m benchmarks.new_rows DATA_FOLDER WORK_FOLDER --cases flipkart-3 uhtt-700 noisy-1000 --seeds 5

flipkart-N   data.csv at the category depth N, and then new.csv
redrawn-N    the same, with the rows of both files dealt anew for each seed
uhtt-N       N rows of uhtt_appliances without near-duplicates, and then 2,000 others
beauty-N     N rows of amazon_beauty, and then its test.csv
noisy-N      the same with noisy labels, for the default epochs and for ten times as many

Each finished run is kept in WORK_FOLDER, so the same command goes on where it stopped.
"""

import argparse
import json
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch
from sklearn.metrics import roc_auc_score

from pgmwn_fast.config import TrainConfig
from pgmwn_fast.data.catalogue import catalogue_of, category_indices, category_names, read_catalogue
from pgmwn_fast.data.reading import Reading
from pgmwn_fast.data.splitting import Inputs, family_keys
from pgmwn_fast.inference.acceptance import acceptance, min_confidence
from pgmwn_fast.inference.evaluation import evaluate
from pgmwn_fast.pipeline import finishing, fitting, stages, writers

CASES = ["flipkart-2", "flipkart-3", "flipkart-4", "uhtt-700", "uhtt-5000"]
PRECISION = 0.9
NEW_UHTT_ROWS = 2000


def dealt(titles, labels, size, seed, most_new=None):
    """Draws `size` rows for the file, and the new rows from the rest."""
    order = np.random.default_rng(seed).permutation(len(titles))
    parts = order[:size], order[size:][:most_new]
    return [catalogue_of([titles[row] for row in rows], [labels[row] for row in rows]) for rows in parts]


def flipkart(folder, depth):
    data = read_catalogue(folder / "flipkart/data.csv", Reading(category_depth=depth))
    known = category_names(data.labels)
    return data, read_catalogue(folder / "flipkart/new.csv", data.reading.for_other_file(), known=known)


def files_of(folder, case, seed):
    """Returns the file, the new rows, and which labels of the file were changed, if any were."""
    name, number = case.rsplit("-", 1)
    number = int(number)
    if name == "flipkart":
        return *flipkart(folder, number), None
    if name == "redrawn":
        data, new = flipkart(folder, number)
        return *dealt(data.titles + new.titles, data.labels + new.labels, len(data), seed), None
    if name == "uhtt":
        whole = read_catalogue(folder / "uhtt_appliances/all.csv.gz")
        distinct = whole.select(np.unique(family_keys(whole.titles, 0), return_index=True)[1])
        return *dealt(distinct.titles, distinct.labels, number, seed, NEW_UHTT_ROWS), None
    names = "train", {"beauty": "train", "noisy": "train_noisy"}[name], "test"
    true, given, new = (read_catalogue(folder / f"amazon_beauty/{name}.csv") for name in names)
    rows = np.sort(np.random.default_rng(seed).permutation(len(given))[:number])
    is_changed = np.array(true.labels)[rows] != np.array(given.labels)[rows]
    return given.select(rows), new, is_changed if is_changed.any() else None


def scores_on(predictor, new):
    found = evaluate(predictor, new, category_indices(new.labels, predictor.card.categories), None)
    limit = min_confidence(predictor.card.confidence_limits, PRECISION)
    unseen = np.mean(found.predictions.targets >= len(predictor.card.categories))
    return found.metrics | acceptance(limit, PRECISION, found.predictions) | {"unseen": float(unseen)}


def measured_run(config, data, new):
    """Trains and saves. Returns the result, the scores on `new` before the held-out rows were learned, and the cost."""
    clock = time.process_time if config.device == "cpu" else time.perf_counter
    seconds, before, score_unseen = Counter(), {}, finishing.score_unseen

    def timed(function, name):
        def call(*arguments):
            started = clock()
            result = function(*arguments)
            seconds[name(*arguments)] += clock() - started
            return result

        return call

    def score_all(predictor, *arguments):
        evaluations = score_unseen(predictor, *arguments)
        before.update(timed(scores_on, lambda *_: "aside")(predictor, new))
        return evaluations

    def fit_name(trained, rows):
        return "ngrams" if len(rows) > len(trained.splits.training_rows) else "first ngrams"

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for owner, name, function in (
            (stages.Stages, "learn_held_out", timed(stages.Stages.learn_held_out, lambda *_: "steps")),
            (finishing, "complete", timed(finishing.complete, fit_name)),
            (finishing, "score_unseen", score_all),
        ):
            stack.enter_context(patch.object(owner, name, function))
        started = clock()
        result = fitting.fit(config, Inputs(data))
        writers.write_result(folder, result)
    rest = clock() - started - seconds["aside"] - seconds["steps"] - seconds["ngrams"]
    cost = {
        "seconds": rest,
        "cost of steps": seconds["steps"] / rest,
        "cost of ngrams": seconds["ngrams"] / rest,
    }
    return result, before, cost


def run_case(arguments, case, seed):
    path = arguments.work / f"{case}-{seed}.json"
    if path.exists():
        return json.loads(path.read_text())
    torch.set_num_threads(arguments.threads)
    data, new, is_changed = files_of(arguments.data, case, seed)
    options = {name: getattr(arguments, name) for name in ("encoder", "device", "amp")}
    config = TrainConfig(**options, seed=seed, show_progress=False)
    result, before, cost = measured_run(config, data, new)
    reported, estimates, real = (
        result.metrics["test"],
        result.metrics["new_rows"],
        scores_on(result.predictor, new),
    )
    low, high = estimates["intervals"]["test"]["micro_accuracy"]
    figures = {
        "reported": reported["micro_accuracy"],
        "real": real["micro_accuracy"],
        "gap": reported["micro_accuracy"] - real["micro_accuracy"],
        "within interval": float(low <= real["micro_accuracy"] <= high),
        "reported F1": reported["macro_f1"],
        "real F1": real["macro_f1"],
        "reported unseen": estimates["unseen_category_share"],
        "real unseen": real["unseen"],
        "precision": real["precision"],
        "accepted": real["accepted_share"],
        "gain": real["micro_accuracy"] - before["micro_accuracy"],
        "gain in F1": real["macro_f1"] - before["macro_f1"],
        "cost": cost["cost of steps"] + cost["cost of ngrams"],
        **cost,
    }
    if is_changed is not None:
        longer = fitting.fit(replace(config, epochs=10 * len(result.metrics["epochs"])), Inputs(data))
        figures |= {
            "AUROC": roc_auc_score(is_changed, result.audit.suspicions),
            "longer AUROC": roc_auc_score(is_changed, longer.audit.suspicions),
            "longer real F1": scores_on(longer.predictor, new)["macro_f1"],
        }
    figures = {"case": case, "seed": seed, **figures}
    path.write_text(json.dumps(figures, indent=2))
    print(figures, flush=True)
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="holds flipkart/, uhtt_appliances/ and amazon_beauty/")
    parser.add_argument("work", type=Path, help="give each encoder and device its own")
    parser.add_argument("--cases", nargs="+", default=CASES)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--encoder")
    parser.add_argument(
        "--device", default="cpu", help="the cost is processor time on cpu, and else wall time"
    )
    parser.add_argument("--amp", action="store_true")
    parser.add_argument("--processes", type=int, default=1, help="runs at once")
    parser.add_argument("--threads", type=int, default=1, help="of each run")
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    cases, seeds = zip(
        *((case, seed) for seed in range(arguments.seeds) for case in arguments.cases), strict=True
    )
    with ProcessPoolExecutor(arguments.processes, get_context("spawn")) as pool:
        runs = pd.DataFrame(pool.map(partial(run_case, arguments), cases, seeds))
    runs = runs.drop(columns="seed").set_index("case").astype(float)
    runs["absolute gap"], runs["seconds"] = runs["gap"].abs(), runs["seconds"] / 100
    table = runs.groupby("case", sort=False).mean()
    table["lowest precision"] = runs["precision"].groupby("case").min()
    print(f"Means of {arguments.seeds} seeds, in percent but for the seconds:")
    print((100 * table).T.round(1).to_string())


if __name__ == "__main__":
    main()
