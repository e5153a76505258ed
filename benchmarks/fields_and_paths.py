"""Scores several text columns, and borrowing from parents, on catalogues whose categories are paths.

    python -m benchmarks.fields_and_paths DATA_FOLDER --out RUNS [--seeds 0 1 2] [--cases titles fields ...]

titles       the MWPD 2020 challenge (mwpd2020), from its titles
fields       the same from three columns, and then that model on test rows that have only their titles
joined       the same with the three columns joined
flipkart-N   flipkart/data.csv at the category depth N, tested on new.csv

Each encoder is trained once, and then gets an n-gram model with parents and one without. The challenge's score is
the mean of the levels' weighted F1. Runs that RUNS holds already are not repeated.
"""

import argparse
import json
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from pgmwn_fast.config import TrainConfig
from pgmwn_fast.data.texts import Texts
from pgmwn_fast.inference.acceptance import acceptance, min_confidence
from pgmwn_fast.inference.evaluation import evaluate
from pgmwn_fast.pipeline import finishing, fitting
from pgmwn_fast.pipeline.digests import digest
from pgmwn_fast.pipeline.inputs import read_inputs

COLUMNS = ["title", "site_category", "description"]


def config_of(case, folder):
    if case.startswith("flipkart-"):
        files = {"data": folder / "flipkart/data.csv", "test": folder / "flipkart/new.csv"}
        return TrainConfig(**files, category_depth=int(case.removeprefix("flipkart-")))
    data, valid, test = (folder / f"mwpd2020/{name}.csv.gz" for name in ("train", "valid", "test"))
    columns = COLUMNS[:1] if case == "titles" else COLUMNS
    method = "pgmwn-ldam" + ":joined-columns" * (case == "joined")
    return TrainConfig(data=data, valid=valid, test=test, text_column=columns, method=method)


def figures(predictor, valid, test):
    limit = min_confidence(predictor.confidence_limits, 0.9)
    return {
        "mean weighted F1": np.mean([level["weighted_f1"] for level in test.metrics["levels"]]),
        "macro-F1": test.metrics["macro_f1"],
        "on validation": valid and valid.metrics["macro_f1"],
        "precision for 0.9": acceptance(limit, 0.9, test.predictions)["precision"],
    }


def run(config):
    started = time.perf_counter()
    trained = fitting.train(config, read_inputs(config))
    result = finishing.finish(trained)
    seconds = time.perf_counter() - started
    predictor, test = result.predictor, result.splits.test
    found = {"default": figures(predictor, result.valid, result.test) | {"seconds": seconds}}
    if predictor.card.reading.detail_columns:
        titles = Texts(read_inputs(replace(config, text_column=COLUMNS[:1])).test.titles)
        found["titles alone"] = figures(
            predictor, None, evaluate(predictor, test.catalogue, test.targets, None, titles)
        )
    flat = finishing.finish(
        replace(trained, config=replace(trained.config, method=f"{config.method}:no-parents"))
    )
    return found | {"no parents": figures(flat.predictor, flat.valid, flat.test)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--cases", nargs="+", default=["titles", "fields", "joined", "flipkart-3"])
    parser.add_argument("--encoder")
    arguments, found = parser.parse_args(), {}
    arguments.out.mkdir(parents=True, exist_ok=True)
    for case in arguments.cases:
        for seed in arguments.seeds:
            config = replace(
                config_of(case, arguments.folder), amp=True, seed=seed, encoder=arguments.encoder
            )
            path = arguments.out / f"{case}-{seed}-{digest(config.settings())}.json"
            if not path.exists():
                path.write_text(json.dumps(run(config)))
            found |= {(case, name, seed): row for name, row in json.loads(path.read_text()).items()}
    table = pd.DataFrame.from_dict(found, orient="index", dtype=float)
    print(table.groupby(level=[0, 1], sort=False).mean().round(4).to_string())


if __name__ == "__main__":
    main()
