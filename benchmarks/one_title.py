"""The median and the 99th percentile of the time for one title a call, beside the `transformers` pipeline.

python -m benchmarks.one_title MODEL FILE_OF_TITLES
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import transformers

from examples.onnx_predict import OnnxCategorizer
from pgmwn_fast import Categorizer, export
from pgmwn_fast.data.catalogue import read_catalogue
from pgmwn_fast.training.hardware import choose_device, mixed_precision

TURN, TURNS = 100, 10


def pipeline(folder, categories, precision):
    stock = transformers.AutoModelForSequenceClassification.from_pretrained(
        folder, num_labels=categories, dtype=precision
    )
    ready = transformers.pipeline("text-classification", stock, tokenizer=str(folder))
    return lambda title: ready(title, truncation=True, max_length=64)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("titles", type=Path)
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    titles = read_catalogue(arguments.titles).titles[: TURN * TURNS]
    plain, mixed = (Categorizer.load(arguments.model, amp=amp) for amp in (False, True))
    fast = Categorizer.load(arguments.model, fast=True)
    with tempfile.TemporaryDirectory() as folder:
        assert export.main(["--model", str(arguments.model), "--out", folder]) == 0
        served = OnnxCategorizer(folder)
    answers = [served.categorize(title)["predicted_category"] for title in titles]
    print(f"onnxruntime agrees on {(plain.predict(titles) == answers).sum()} of {len(titles)} titles")

    peer = arguments.model / "encoder", len(plain.classes_)
    contenders = {
        "pipeline": pipeline(*peer, torch.float32),
        "Categorizer": lambda title: plain.predict([title]),
        "onnxruntime": served.categorize,
        "pipeline, mixed precision": pipeline(*peer, mixed_precision(choose_device(None)) or torch.float32),
        "Categorizer, mixed precision": lambda title: mixed.predict([title]),
        "Categorizer, fast": lambda title: fast.predict([title]),
    }
    seconds = {name: [] for name in contenders}
    for start in [0, *range(0, len(titles), TURN)]:  # the first turn warms up
        for name, call in contenders.items():
            time.sleep(0.2)  # until the last one's threads stop spinning
            for title in titles[start : start + TURN]:
                started = time.perf_counter()
                call(title)
                seconds[name].append(time.perf_counter() - started)
    for name, times in seconds.items():
        print(
            "{:30} p50 {:6.2f} ms   p99 {:6.2f} ms".format(
                name, *1e3 * np.quantile(times[TURN:], [0.5, 0.99])
            )
        )


if __name__ == "__main__":
    main()
