"""Writes a generated catalogue, runs `train` on it, and prints when each phase began and the memory it took.

python -m benchmarks.large_catalogue FOLDER ROWS CATEGORIES [--until-step N] [options of train]
"""

import argparse
import csv
import re
import sys
import time
from pathlib import Path

STARTED = time.perf_counter()


def write_catalogue(path, rows, categories):
    """Titles of about 21 tokens: a brand, words of the category, common words and a model number. Sizes follow Zipf."""
    import numpy as np
    import transformers

    from pgmwn_fast.models.languages import DEFAULT_ENCODER

    vocabulary = transformers.AutoTokenizer.from_pretrained(DEFAULT_ENCODER).get_vocab()
    words = np.array(
        [word for word in sorted(vocabulary, key=vocabulary.get) if re.fullmatch("[a-z]{3,}", word)], object
    )
    generator = np.random.default_rng(0)
    own_words = generator.choice(words, (categories, 6))
    shares = 1 / (np.arange(categories) + 10)
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["id", "title", "category"])
        for start in range(0, rows, 50_000):
            numbers = np.arange(start, min(start + 50_000, rows))
            size = len(numbers)
            drawn = np.where(
                numbers < categories, numbers, generator.choice(categories, size, p=shares / shares.sum())
            )
            own = own_words[drawn[:, None], generator.integers(6, size=(size, 3))]
            common = words[generator.zipf(1.2, (size, 16)) % len(words)]
            brands = words[generator.zipf(1.1, size) % len(words)]
            for number, category, brand, first, rest, length in zip(
                numbers, drawn, brands, own, common, generator.integers(3, 17, size), strict=True
            ):
                title = (
                    f"{brand.title()} {' '.join(first)}, {' '.join(rest[:length])} X{number * 7919 % 99991}"
                )
                writer.writerow([f"P{number:09}", title, "{} > {} {}".format(*own_words[category])])


def report(event):
    status = dict(re.findall(r"(Vm\w+):\s*(\d+)", Path("/proc/self/status").read_text()))
    now, peak = (int(status[name]) * 1024 / 1e9 for name in ("VmRSS", "VmHWM"))
    print(
        f"{time.perf_counter() - STARTED:7.1f} s  {now:5.2f} GB now  {peak:5.2f} GB at most  {event}",
        flush=True,
    )


def announce(owner, name, event):
    """`event` gets the call's arguments, and returns what to print or None."""
    original = getattr(owner, name)

    def announced(*arguments):
        if text := event(*arguments):
            report(text)
        return original(*arguments)

    setattr(owner, name, announced)


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("folder", type=Path)
    parser.add_argument("rows", type=int)
    parser.add_argument("categories", type=int)
    parser.add_argument("--until-step", type=int, help="stop there")
    arguments, options = parser.parse_known_args()
    path = arguments.folder / f"catalogue-{arguments.rows}-{arguments.categories}.csv"
    if not path.exists():
        arguments.folder.mkdir(parents=True, exist_ok=True)
        write_catalogue(path, arguments.rows, arguments.categories)
        sys.exit(f"Wrote {path}. Run the command again to train on it.")

    from pgmwn_fast import train
    from pgmwn_fast.methods import categorize
    from pgmwn_fast.pipeline import finishing, fitting, writers

    def on_step(job, step, steps):
        if step == arguments.until_step:
            report(f"step {step}")
            sys.exit()
        return step % 200 == 0 and f"step {step}"

    announce(fitting, "initial_model", lambda *_: "read and split")
    announce(categorize.CategorizeJob, "prepare", on_step)
    announce(fitting, "audit_labels", lambda *_: "audit")
    announce(finishing, "add_ngrams", lambda *_: "n-gram model")
    announce(finishing, "calibrate", lambda *_: "held-out rows")
    announce(writers, "write_result", lambda *_: "saving")
    status = train.main(["--data", str(path), "--out", str(path.with_suffix("")), "--overwrite", *options])
    report("done")
    sys.exit(status)


if __name__ == "__main__":
    main()
