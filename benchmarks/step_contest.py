"""Our job and a stock classifier on copies of one encoder, with the same rows and dropout, both under mixed precision.

The peers get batches grouped by length, made ahead and already on the device. Ours are drawn at random and packed
within the timed call. Token dropout is off, since it would give us shorter titles than the peers.
"""

import copy
from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers

from pgmwn_fast.data.tokens import MARK_SHIFT
from pgmwn_fast.meta import LossWeightNet
from pgmwn_fast.ops import extension
from pgmwn_fast.ops._encoder.int8 import int8_factor, int8_product, int8_reference
from pgmwn_fast.ops._encoder.products import product
from pgmwn_fast.training.hardware import mixed_precision
from pgmwn_fast.training.job import StepOptions
from pgmwn_fast.training.loop import Loop

from .peers import plain_step
from .workloads import bert_config, classifier_losses, our_job, padded_batch, titles

SHAPES = ["MiniLM-L6", pytest.param("bert-base", marks=pytest.mark.full)]
BANDS = 4
"""The fewest steps for a call, so that the peers meet short and long titles."""
_ENDLESS = 10**6
# A GPU works through queued steps, so a call must hold many for its last wait not to count.
_GPU_STEPS = 32
_CAPTURE_STEPS = 600


def _rounded_linear(inputs, weight, bias):
    return int8_reference(inputs.flatten(0, -2), weight, bias).unflatten(0, inputs.shape[:-1])


class Contest:
    def __init__(self, shape, device, recipe, steps, amp=True, batch_size=32, workload=None, **config):
        """Each timed call takes `steps` steps on the CPU, and more on a GPU."""
        source, self.examples, self.names = workload or titles()
        self.device, self.precision = device, mixed_precision(device) if amp else None
        self._amp = amp
        self.steps = _GPU_STEPS if device.type == "cuda" else steps
        self.case = f"{shape}, {source}, {str(self.precision or torch.float32).removeprefix('torch.')}"
        torch.manual_seed(0)
        config = bert_config(shape, recipe.dropout, num_labels=len(self.names), **config)
        self.stock = transformers.AutoModelForSequenceClassification.from_config(config).to(device)
        self.optimizer = torch.optim.AdamW(self.stock.parameters(), lr=recipe.encoder_rate, fused=True)
        self.loss_fn = partial(classifier_losses, precision=self.precision)

        self._recipe, self.options = replace(recipe, token_dropout=0.0), StepOptions(batch_size)
        job = self._new_job(self.options)
        self.model = job.reweighter.model
        self._check_embeddings()
        self.start(job)

    def _new_job(self, options):
        bert = copy.deepcopy(self.stock.base_model)
        return our_job(
            bert, self.examples, self.names, self._recipe, options, self.device, self.precision, self._amp
        )

    def start(self, job):
        self.job, self.loop = job, Loop(job, _ENDLESS, show_progress=False)
        if job.use_graphs:  # capture the usual sizes first; a run pays for that once
            self.loop.run(_CAPTURE_STEPS)
            assert self.loop.runner.use_graphs

    def ours(self):
        self.loop.run(self.steps)

    def our_variants(self):
        """Returns our own steps without int8. On a GPU: without graphs, and the host's preparation alone."""
        if self.model.encoder.has_int8_gradients():
            job = self._new_job(self.options)
            job.reweighter.model.encoder.int8 = False
            return {"ours without int8": partial(Loop(job, _ENDLESS, show_progress=False).run, self.steps)}
        if not self.job.use_graphs:
            return {}
        loop = Loop(self._new_job(replace(self.options, cuda_graphs=False)), _ENDLESS, show_progress=False)
        return {
            "ours without graphs": partial(loop.run, self.steps),
            "ours, preparing alone": lambda: [
                self.job.prepare(step + 1, _ENDLESS) for step in range(self.steps)
            ],
        }

    @torch.no_grad()
    def _check_embeddings(self):
        ids, mask, _ = self.batch(np.arange(8))
        segments = torch.zeros_like(ids)
        marks = self.examples.tokens.select(np.arange(8)).flatten()[0] >> MARK_SHIFT
        segments[mask == 1] = torch.from_numpy(marks % 2).to(segments)
        for_pairs = {"token_type_ids": segments} if segments.any() else {}
        # On bert-base's random weights, AVX2's rounding alone makes 3.3%. There the stock model takes it too.
        encoder = self.model.encoder
        is_coarse = (
            encoder.runs_in_int8() and extension.cpu.__name__.endswith("avx2") and encoder.width >= 768
        )
        with mock.patch.object(F, "linear", _rounded_linear if is_coarse else F.linear):
            states = self.stock.eval().base_model(ids, attention_mask=mask, **for_pairs).last_hidden_state
        pooled = (mask * (1 - segments))[..., None]
        is_first = encoder.pooling == "first"
        expected = states[:, 0] if is_first else (states * pooled).sum(1) / pooled.sum(1)
        found = self.model.embeddings(self.examples.tokens.select(np.arange(8)))
        assert (found - expected).norm() < 0.03 * expected.norm()
        self.stock.train()

    def batch(self, rows):
        return padded_batch(self.examples, rows, self.device)

    def grouped_rows(self, seed=0):
        """Returns the rows of one call's batches: from the middle of each of `steps` equal bands of length."""
        shuffled = np.random.default_rng(seed).permutation(len(self.examples.targets))
        by_length = shuffled[np.argsort(self.examples.tokens.lengths[shuffled], kind="stable")]
        size = self.options.batch_size
        starts = (np.arange(self.steps) + 0.5) * len(by_length) / self.steps - size / 2
        return [by_length[start : start + size] for start in starts.astype(int).clip(0)]

    def peer(self, take_step, batches=None):
        """Returns a callable that runs `take_step` on each of one call's batches."""
        batches = batches or list(map(self.batch, self.grouped_rows()))

        def run():
            for batch in batches:
                take_step(batch)

        return run

    def plain_peer(self, batches=None):
        return self.peer(lambda batch: plain_step(self.optimizer, self.loss_fn(self.stock, batch)), batches)

    def ungrouped_peer(self):
        """Returns plain fine-tuning as most people run it, on random batches."""
        return self.plain_peer([self.batch(self.job.batch_rows(step)) for step in range(self.steps)])

    def compiled_peer(self):
        """Returns plain fine-tuning under `torch.compile`, which on a GPU replays CUDA graphs too."""
        torch.compiler.reset()
        model = copy.deepcopy(self.stock)
        optimizer = torch.optim.AdamW(model.parameters(), lr=self._recipe.encoder_rate, fused=True)
        mode = "reduce-overhead" if self.device.type == "cuda" else None
        losses = torch.compile(partial(self.loss_fn, model), mode=mode)

        def take_step(batch):
            torch.compiler.cudagraph_mark_step_begin()
            for tensor in batch[:2]:
                torch._dynamo.maybe_mark_dynamic(tensor, 1)
            plain_step(optimizer, losses(batch))

        return self.peer(take_step)

    def meta_peer(self, take_step, model=None, optimizer=None):
        weight_net = LossWeightNet().to(self.device)
        weight_optimizer = torch.optim.Adam(weight_net.parameters(), fused=True)
        trained = model or self.stock, optimizer or self.optimizer, self.loss_fn, weight_net, weight_optimizer
        pairs = zip(*(map(self.batch, self.grouped_rows(seed)) for seed in (0, 1)), strict=True)
        return self.peer(lambda pair: take_step(*trained, *pair), list(pairs))

    def floor(self, products):
        """Multiplies as much as `products` passes a step through the encoder's matrices, in large square products."""
        weights = sum(
            weight.numel() for weight in self.model.encoder.layers.parameters() if weight.dim() == 2
        )
        tokens = self.examples.tokens.lengths.mean() * self.job.batch_size * self.steps
        side = 768 if self.device.type == "cpu" else 4096
        matrix = torch.randn(side, side, device=self.device).to(self.precision or torch.float32)
        columns = round(products * weights * tokens / side**2)
        sizes = [min(side, columns - start) for start in range(0, columns, side)]
        if self.model.encoder.runs_in_int8():
            factor = int8_factor(matrix)
            return lambda: [len(int8_product(matrix[:size], factor)) for size in sizes]
        return lambda: [len(product(matrix[:size], matrix.T)) for size in sizes]

    def time(self, compare, case, peers, group, rounds):
        """Times our step beside `peers`. `rounds` is for the CPU."""
        rounds = 5 if self.device.type == "cuda" else rounds
        warmup = 3 if "compiled" in peers else 1  # it compiles, records its graphs, and then replays them
        compare(case, self.ours, peers, group=group, rounds=rounds, warmup=warmup, steps=self.steps)
