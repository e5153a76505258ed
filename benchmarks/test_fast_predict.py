"""`Categorizer.load(folder, fast=True)` against OpenVINO in int8, from titles to categories.

The shortcut's share depends on the model, so this needs a trained one, in PGMWN_BENCHMARK_MODEL. The titles are those
of the `test.csv` beside PGMWN_BENCHMARK_DATA, which that model has not seen.
"""

import os
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from pgmwn_fast import Categorizer
from pgmwn_fast.data.catalogue import read_catalogue
from pgmwn_fast.data.texts import Texts
from pgmwn_fast.inference.predictor import Predictor

from .workloads import DATA

MODEL = os.environ.get("PGMWN_BENCHMARK_MODEL")
pytestmark = [pytest.mark.full, pytest.mark.skipif(MODEL is None, reason="needs PGMWN_BENCHMARK_MODEL")]


class PooledClassifier(torch.nn.Module):
    """The model's own encoder and head, as a stock module."""

    def __init__(self, head):
        super().__init__()
        self.encoder = transformers.AutoModel.from_pretrained(Path(MODEL, "encoder"))
        table = head(head.names, head.names, None).categories.detach()
        self.register_buffer("table", torch.nn.functional.normalize(table))

    def forward(self, ids, mask):
        states = self.encoder(ids, attention_mask=mask).last_hidden_state
        return (states * mask[..., None]).sum(1) @ self.table.T


def sorted_batches(tokenizer, titles, size):
    """Yields each batch's rows, and its ids and mask."""
    ids = [encoding.ids for encoding in tokenizer.encode_batch_fast(titles)]
    lengths = np.array(list(map(len, ids)))
    by_length = np.argsort(lengths)
    for start in range(0, len(ids), size):
        rows = by_length[start : start + size]
        mask = np.arange(lengths[rows[-1]]) < lengths[rows, None]
        padded = np.zeros(mask.shape, dtype=np.int64)
        padded[mask] = np.concatenate([ids[row] for row in rows])
        yield rows, (padded, mask.astype(np.int64))


@pytest.fixture
def openvino_peers(monkeypatch):
    """Returns a function that makes a peer for each of OpenVINO's good settings."""
    monkeypatch.setenv("CI", "true")  # both packages then send no usage statistics
    monkeypatch.setenv("NNCF_CI", "1")
    openvino, nncf = pytest.importorskip("openvino"), pytest.importorskip("nncf")

    def make(model, calibration_titles):
        tokenizer = transformers.AutoTokenizer.from_pretrained(Path(MODEL, "encoder")).backend_tokenizer
        tokenizer.no_padding()
        tokenizer.enable_truncation(model.card.max_tokens)
        examples = [batch for _, batch in sorted_batches(tokenizer, calibration_titles, 8)]
        stock = PooledClassifier(model.classifier.head).eval()
        shape = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
        # The last batch may have one row, which would fix that axis.
        example = tuple(map(torch.from_numpy, examples[-2]))
        converted = openvino.convert_model(torch.export.export(stock, example, dynamic_shapes=(shape, shape)))
        options = {"model_type": nncf.ModelType.TRANSFORMER, "subset_size": len(examples)}
        quantized = nncf.quantize(converted, nncf.Dataset(examples), **options)

        def predict(queue, size, titles):
            chosen = np.empty(len(titles), dtype=np.int64)
            queue.set_callback(
                lambda request, rows: chosen.put(rows, request.get_output_tensor().data.argmax(1))
            )
            for rows, batch in sorted_batches(tokenizer, titles, size):
                queue.start_async(batch, rows)
            queue.wait_all()
            return chosen

        peers = {}
        # With AVX2 alone, its floating point can be faster than its int8.
        for kind, graph, hint, size in (
            ("int8", quantized, "LATENCY", 32),
            ("int8", quantized, "THROUGHPUT", 8),
            ("int8", quantized, "THROUGHPUT", 32),
            ("not quantized", converted, "THROUGHPUT", 32),
        ):
            settings = {"PERFORMANCE_HINT": hint, "INFERENCE_NUM_THREADS": torch.get_num_threads()}
            queue = openvino.AsyncInferQueue(openvino.Core().compile_model(graph, "CPU", settings))
            peers[f"OpenVINO, {kind}, {hint.lower()}, {size}"] = partial(predict, queue, size)
        return peers

    return make


def test_fast_predict(compare, openvino_peers):
    test = read_catalogue(DATA.with_name("test.csv"))
    titles, labels = list(test.titles), np.array(test.labels)
    usual, fast = (Categorizer.load(MODEL, "cpu", amp=True, fast=fast) for fast in (False, True))
    model = Predictor.load(Path(MODEL), "cpu", amp=False, fast=True).model
    peers = openvino_peers(model, list(read_catalogue(DATA).titles[::40]))

    accuracy, fast_accuracy = (np.mean(ours.predict(titles) == labels) for ours in (usual, fast))
    assert fast_accuracy >= accuracy - 0.005
    for peer in peers.values():
        assert np.mean(np.array(model.card.categories)[peer(titles)] == labels) >= accuracy - 0.1

    others = {name: partial(peer, titles) for name, peer in peers.items()}
    others["ours without the shortcut"] = partial(Predictor(model).answers, Texts(titles))
    others["ours without --fast"] = partial(usual.predict, titles)
    case = f"{len(titles):,} titles, accuracy {accuracy:.4f}, with --fast {fast_accuracy:.4f}"
    compare(case, partial(fast.predict, titles), others, group="predict --fast", rounds=3, warmup=0)
