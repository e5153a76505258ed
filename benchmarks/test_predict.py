"""`predict` from file to file, the model's loading included, against the `transformers` pipeline."""

import csv
import itertools
import subprocess
import sys
from functools import partial

import pytest
import torch
import transformers

from pgmwn_fast import Categorizer, predict
from pgmwn_fast.training.hardware import mixed_precision

from .workloads import bert_config, texts

pytestmark = pytest.mark.full


PIPELINE_SCRIPT = """
import csv, sys, transformers
rows = list(csv.reader(open(sys.argv[1] + "/in.csv", encoding="utf-8")))[1:]
pipeline = transformers.pipeline("text-classification", sys.argv[1] + "/stock")
answers = pipeline([title for _, title in rows], batch_size=8, truncation=True, max_length=64)
csv.writer(sys.stdout).writerows([*row, answer["label"]] for row, answer in zip(rows, answers))
"""


def write_inputs(folder, shape, rows):
    """Saves a stock classifier, our model on its encoder, and a file of titles. Returns the options of `predict`."""
    _, catalogue, tokenizer = texts()
    config = bert_config(shape, 0.0, num_labels=len(set(catalogue.labels)))
    for part in (transformers.BertForSequenceClassification(config), tokenizer):
        part.save_pretrained(folder / "stock")
    ours = Categorizer(folder / "stock", max_steps=1, amp=True).fit(catalogue.titles, catalogue.labels)
    ours.save(folder / "model")
    with (folder / "in.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("id", "title"), *enumerate(first_titles(rows))])
    options = {"--model": "model", "--data": "in.csv", "--out": "out.csv"}
    return ["--overwrite", *(f"{option}={folder / name}" for option, name in options.items())]


def first_titles(count):
    return list(itertools.islice(itertools.cycle(texts()[1].titles), count))


def read_answers(folder):
    with (folder / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        return [record["predicted_category"] for record in csv.DictReader(file)]


def test_cold_start(compare, tmp_path):
    """Both sides start a process, and load their libraries and their model."""
    options = write_inputs(tmp_path, "MiniLM-L6", rows=100)

    def process(*arguments):
        return partial(subprocess.run, [sys.executable, *arguments], check=True, capture_output=True)

    ours = process("-m", "pgmwn_fast.predict", "--fast", *options)
    peers = {"pipeline script": process("-c", PIPELINE_SCRIPT, tmp_path)}
    compare("MiniLM-L6, 100 titles", ours, peers, group="predict, from process start", rounds=3, warmup=0)
    assert len(read_answers(tmp_path)) == 100


@pytest.mark.parametrize(
    ("shape", "rows", "peer_rows"), [("MiniLM-L6", 100_000, 2000), ("bert-base", 5000, 250)]
)
def test_predict(compare, device, tmp_path, shape, rows, peer_rows):
    """The pipeline is loaded already."""
    arguments, titles = write_inputs(tmp_path, shape, rows), first_titles(rows)

    def file_to_file():
        assert predict.main([*arguments, "--amp"]) == 0

    precision = mixed_precision(device) or torch.float32
    pipeline = transformers.pipeline(
        "text-classification", str(tmp_path / "stock"), dtype=precision, device=device
    )
    pipeline(titles[:64], batch_size=32)
    peers = {
        f"pipeline, batch {size}": partial(
            pipeline, titles[:peer_rows], batch_size=size, truncation=True, max_length=64
        )
        for size in ((8, 32, 128) if device.type == "cpu" else (32, 128, 512))
    }
    case = f"{shape}, {rows:,} {texts()[0]}, {str(precision).removeprefix('torch.')}"
    compare(case, file_to_file, peers, group="predict", rounds=1, warmup=0, peer_share=peer_rows / rows)

    found, ours = read_answers(tmp_path), Categorizer.load(tmp_path / "model", amp=True)
    assert len(found) == rows
    assert (ours.predict(titles[:200]) == found[:200]).mean() > 0.95
