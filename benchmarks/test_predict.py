"""`predict` from file to file, the model's loading included, against a `transformers` pipeline that is ready."""

import csv
import itertools
from functools import partial

import pytest
import torch
import transformers

from pgmwn_fast import Categorizer, predict
from pgmwn_fast.training.hardware import mixed_precision

from .workloads import bert_config, texts

pytestmark = pytest.mark.full


@pytest.mark.parametrize(
    ("shape", "rows", "peer_rows"), [("MiniLM-L6", 100_000, 2000), ("bert-base", 5000, 250)]
)
def test_predict(compare, device, tmp_path, shape, rows, peer_rows):
    source, catalogue, tokenizer = texts()
    config = bert_config(shape, 0.0, num_labels=len(set(catalogue.labels)))
    stock = transformers.BertForSequenceClassification(config)
    stock.bert.save_pretrained(tmp_path / "encoder")
    tokenizer.save_pretrained(tmp_path / "encoder")
    ours = Categorizer(tmp_path / "encoder", max_steps=1, amp=True).fit(catalogue.titles, catalogue.labels)
    ours.save(tmp_path / "model")

    titles = list(itertools.islice(itertools.cycle(catalogue.titles), rows))
    with (tmp_path / "in.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("id", "title"), *enumerate(titles)])
    options = {"--model": "model", "--data": "in.csv", "--out": "out.csv"}
    arguments = [f"{option}={tmp_path / name}" for option, name in options.items()]

    def file_to_file():
        assert predict.main([*arguments, "--amp", "--overwrite"]) == 0

    precision = mixed_precision(device) or torch.float32
    pipeline = transformers.pipeline(
        "text-classification", stock.to(precision), tokenizer=tokenizer, device=device
    )
    pipeline(titles[:64], batch_size=32)
    peers = {
        f"pipeline, batch {size}": partial(
            pipeline, titles[:peer_rows], batch_size=size, truncation=True, max_length=64
        )
        for size in ((8, 32, 128) if device.type == "cpu" else (32, 128, 512))
    }
    case = f"{shape}, {rows:,} {source}, {str(precision).removeprefix('torch.')}"
    compare(case, file_to_file, peers, group="predict", rounds=1, warmup=0, peer_share=peer_rows / rows)

    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        found = [record["predicted_category"] for record in csv.DictReader(file)]
    assert len(found) == rows
    assert (ours.predict(titles[:200]) == found[:200]).mean() > 0.95
