"""`train` from a file to a saved model and its audit, against a script that fine-tunes and saves with `transformers`.

Both read the file, load the encoder, take as many steps, and score the held-out rows after each epoch.
"""

import csv
import json

import numpy as np
import pytest
import torch
import transformers

from pgmwn_fast import train
from pgmwn_fast.data.catalogue import category_indices, category_names, read_catalogue
from pgmwn_fast.data.tokens import tokenize
from pgmwn_fast.methods.categorize import Examples
from pgmwn_fast.training.hardware import mixed_precision

from .peers import plain_step
from .workloads import bert_config, classifier_losses, padded_batch, texts

pytestmark = pytest.mark.full
EPOCHS, BATCH, SCORED_BATCH = 3, 32, 512


def grouped(examples, rows, size):
    by_length = rows[np.argsort(examples.tokens.lengths[rows], kind="stable")]
    return [by_length[start : start + size] for start in range(0, len(rows), size)]


def fine_tune(folder, device):
    catalogues = [read_catalogue(folder / name) for name in ("train.csv", "valid.csv")]
    names = category_names(catalogues[0].labels + catalogues[1].labels)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "encoder")
    training, valid = (
        Examples(tokenize(tokenizer, part.titles, 64), category_indices(part.labels, names))
        for part in catalogues
    )
    model = transformers.BertForSequenceClassification.from_pretrained(
        folder / "encoder", num_labels=len(names)
    )
    optimizer = torch.optim.AdamW(model.to(device).parameters(), lr=1e-4, fused=True)
    generator, precision = np.random.default_rng(0), mixed_precision(device)
    for _ in range(EPOCHS):
        batches = grouped(training, generator.permutation(len(training.targets)), BATCH)
        model.train()
        for index in generator.permutation(len(batches)):
            batch = padded_batch(training, batches[index], device)
            plain_step(optimizer, classifier_losses(model, batch, precision))
        model.eval()
        with torch.inference_mode():
            for rows in grouped(valid, np.arange(len(valid.targets)), SCORED_BATCH):
                classifier_losses(model, padded_batch(valid, rows, device), precision).cpu()
    model.save_pretrained(folder / "fine-tuned")


@pytest.mark.parametrize("shape", ["MiniLM-L6", "bert-base"])
def test_whole_run(compare, device, tmp_path, shape):
    source, catalogue, tokenizer = texts()
    transformers.BertModel(bert_config(shape, 0.0)).save_pretrained(tmp_path / "encoder")
    tokenizer.save_pretrained(tmp_path / "encoder")
    rows = list(zip(catalogue.titles, catalogue.labels, strict=True))
    rows = rows if device.type == "cuda" else rows[:: len(rows) // 400]
    valid = rows[::8]
    del rows[::8]
    for name, part in (("train.csv", rows), ("valid.csv", valid)):
        with (tmp_path / name).open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([("title", "category"), *part])
    paths = {"--data": "train.csv", "--valid": "valid.csv", "--encoder": "encoder", "--out": "model"}
    arguments = [f"{option}={tmp_path / name}" for option, name in paths.items()]

    def ours():
        assert train.main([*arguments, f"--epochs={EPOCHS}", "--amp", "--overwrite"]) == 0

    # The first run on a GPU compiles the kernels, which Triton then keeps on disk.
    peers, warmup = {"transformers": lambda: fine_tune(tmp_path, device)}, int(device.type == "cuda")
    case = f"{shape}, {len(rows):,} {source}, {EPOCHS} epochs"
    compare(case, ours, peers, group="whole run", rounds=1, warmup=warmup)
    metrics = json.loads((tmp_path / "model/metrics.json").read_text())
    assert "torch" not in metrics["backends"].values()
