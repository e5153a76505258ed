"""Scores new categories, a warm start and --min-precision, from a folder with train.csv, valid.csv and test.csv.

python -m benchmarks.catalogue_changes DATA_FOLDER WORK_FOLDER [--strangers FILE]
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import f1_score

from pgmwn_fast import Categorizer

DRAWS = 5


def trained(out, parts, *options):
    """Runs the command on these rows, unless `out` has that run. Returns its metrics, with the wall time."""
    if not (timing := out / "seconds").exists():
        files = []
        for option, rows in zip(("--data", "--valid", "--test"), parts, strict=True):
            rows.to_csv(path := Path(f"{out}{option}.csv"), index=False)
            files += [option, path]
        started = time.perf_counter()
        command = [sys.executable, "-m", "pgmwn_fast.train", "--amp", *files, *options, "--out", out]
        subprocess.run(command, check=True, capture_output=True)
        timing.write_text(str(time.perf_counter() - started))
    return json.loads((out / "metrics.json").read_text()) | {"seconds": float(timing.read_text())}


def without(parts, categories):
    return [rows[~rows.category.isin(categories)] for rows in parts]


def new_categories(work, parts, new):
    training, _, test = parts
    trained(work / "fewer", without(parts, new))
    is_old = ~test.category.isin(new).to_numpy()

    def scores(model):
        """On the new categories among all rows, and on the others among their own rows."""
        found, old = model.predict(test.title), sorted({*test.category[is_old]})
        return 100 * np.array(
            [
                f1_score(test.category, found, labels=new, average="macro"),
                f1_score(test.category[is_old], found[is_old], labels=old, average="macro"),
            ]
        )

    for name in ("fewer", "fresh"):
        print(
            f"{name}: F1 of the new categories and of the others",
            scores(Categorizer.load(work / name, amp=True)).round(1),
        )
    for count in (0, 1, 5):
        results = []
        for draw in range(DRAWS if count else 1):
            shown = training.sample(frac=1, random_state=draw).groupby("category").head(count)
            model, started = Categorizer.load(work / "fewer", amp=True), time.perf_counter()
            model.add_categories({name: shown.title[shown.category == name] for name in new})
            seconds = time.perf_counter() - started
            results.append(scores(model))
        print(f"added with {count} titles, in {seconds:.2f} s:", np.mean(results, 0).round(1))


def warm_start(work, parts, new, fresh):
    training, *others = without(parts, new)
    trained(
        work / "earlier", [training.sample(round(len(parts[0]) / 1.1), random_state=0).sort_index(), *others]
    )
    for name, run in (
        ("fresh", fresh),
        ("warm", trained(work / "warm", parts, "--init-from", work / "earlier")),
    ):
        print(
            name,
            "macro-F1 {test[macro_f1]:.3f}, {seconds:.0f} s, {train_seconds:.0f} s in steps".format(**run),
        )


def review(work, test, strangers):
    model = Categorizer.load(work / "fresh", amp=True)
    for wanted in (0.8, 0.9, 0.95):
        answers = model.categorize(test.title, wanted)
        is_right = (answers["predicted_category"] == test.category)[~answers["needs_review"]]
        line = f"for {wanted}: {len(is_right) / len(test):.1%} accepted, with the precision {is_right.mean():.1%}"
        if strangers:
            flagged = model.categorize(pd.read_csv(strangers).title, wanted)["needs_review"]
            line += f"; {flagged.mean():.1%} of strangers flagged"
        print(line)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--strangers", type=Path, help="a CSV file of titles from another department")
    arguments = parser.parse_args()
    (work := arguments.work).mkdir(parents=True, exist_ok=True)
    parts = [pd.read_csv(arguments.data / f"{name}.csv") for name in ("train", "valid", "test")]
    categories = np.random.default_rng(0).permutation(sorted({*parts[0].category})).tolist()
    fresh = trained(work / "fresh", parts)
    new_categories(work, parts, categories[: round(len(categories) / 10)])
    warm_start(work, parts, categories[-round(len(categories) / 25) :], fresh)
    review(work, parts[2], arguments.strangers)


if __name__ == "__main__":
    main()
