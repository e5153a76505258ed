"""Our job and a stock classifier on copies of one encoder: same batches, precision and dropout.

Token dropout is off, since it would give us shorter titles than the peers.
"""

import copy
import itertools
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
import transformers

from pgmwn_fast.data.tokens import MARK_SHIFT, distinct_ids
from pgmwn_fast.meta import LossWeightNet
from pgmwn_fast.methods.categorize import CategorizeJob
from pgmwn_fast.models.classifier import Classifier
from pgmwn_fast.models.heads import HEADS
from pgmwn_fast.models.loading import wrap_encoder
from pgmwn_fast.ops._encoder.products import product
from pgmwn_fast.training.hardware import mixed_precision
from pgmwn_fast.training.job import StepOptions
from pgmwn_fast.training.loop import Loop

from .peers import plain_step
from .workloads import bert_config, classifier_losses, padded_batch, titles

SHAPES = ["MiniLM-L6", pytest.param("bert-base", marks=pytest.mark.full)]
_ENDLESS = 10**6


class Contest:
    def __init__(self, shape, device, recipe, amp=True, batch_size=32, workload=None, **config):
        source, self.examples, self.names = workload or titles()
        self.device, self.precision = device, mixed_precision(device) if amp else None
        self.case = f"{shape}, {source}, {str(self.precision or torch.float32).removeprefix('torch.')}"
        torch.manual_seed(0)
        config = bert_config(shape, recipe.dropout, num_labels=len(self.names), **config)
        self.stock = transformers.BertForSequenceClassification(config).to(device)
        self.optimizer = torch.optim.AdamW(self.stock.parameters(), lr=recipe.encoder_rate, fused=True)
        self.loss_fn = partial(classifier_losses, precision=self.precision)

        encoder = wrap_encoder(copy.deepcopy(self.stock.bert), recipe.pooling)
        encoder.train_only_tokens(distinct_ids([self.examples.tokens, self.names]))
        self.model = Classifier(encoder, HEADS[recipe.head](len(self.names), encoder.width)).to(device)
        self.model.precision = self.precision
        self.options = StepOptions(batch_size)
        self._check_embeddings()
        self.start(
            CategorizeJob(
                self.model, self.examples, self.names, replace(recipe, token_dropout=0.0), self.options
            )
        )

    def start(self, job):
        self.job, self.loop = job, Loop(job, _ENDLESS, show_progress=False)
        if job.use_graphs:  # capture the usual sizes first; a run pays for that once
            self.loop.run(200)
            assert self.loop.runner.use_graphs

    @torch.no_grad()
    def _check_embeddings(self):
        ids, mask, _ = self.batch(np.arange(8))
        segments = torch.zeros_like(ids)
        marks = self.examples.tokens.select(np.arange(8)).flatten()[0] >> MARK_SHIFT
        segments[mask == 1] = torch.from_numpy(marks % 2).to(segments)
        states = self.stock.eval().bert(ids, attention_mask=mask, token_type_ids=segments).last_hidden_state
        pooled = (mask * (1 - segments))[..., None]
        is_first = self.model.encoder.pooling == "first"
        expected = states[:, 0] if is_first else (states * pooled).sum(1) / pooled.sum(1)
        ((_, found),) = self.model.infer(self.examples.tokens.select(np.arange(8)))
        assert (found.items - expected).norm() < 0.03 * expected.norm()
        self.stock.train()

    def batch(self, rows):
        return padded_batch(self.examples, rows, self.device)

    def upcoming(self):
        """The numbers of the steps that our job takes next, so that a peer can take the same rows."""
        return itertools.count(self.job.state.step)

    def plain_peer(self, steps, model=None, rows_of=None):
        upcoming, rows_of = self.upcoming(), rows_of or self.job.batch_rows
        model = self.stock if model is None else model

        def run():
            for step in itertools.islice(upcoming, steps):
                plain_step(self.optimizer, self.loss_fn(model, self.batch(rows_of(step))))

        return run

    def meta_peer(self, take_step, model=None, optimizer=None):
        upcoming, weight_net = self.upcoming(), LossWeightNet().to(self.device)
        weight_optimizer = torch.optim.Adam(weight_net.parameters(), fused=True)
        trained = model or self.stock, optimizer or self.optimizer

        def run():
            step = next(upcoming)
            batches = map(self.batch, (self.job.batch_rows(step), self.job.meta_rows(step)))
            take_step(*trained, self.loss_fn, weight_net, weight_optimizer, *batches)

        return run

    def floor(self, products):
        """`products` passes through the encoder's matrices, at the rate of large square products."""
        weights = sum(
            weight.numel() for weight in self.model.encoder.layers.parameters() if weight.dim() == 2
        )
        tokens = self.examples.tokens.lengths.mean() * self.job.batch_size
        side = 768 if self.device.type == "cpu" else 4096
        matrix = torch.randn(side, side, device=self.device).to(self.precision or torch.float32)
        columns = round(products * weights * tokens / side**2)
        sizes = [min(side, columns - start) for start in range(0, columns, side)]
        return lambda: [len(product(matrix[:size], matrix.T)) for size in sizes]

    def rounds(self, on_cpu):
        return 30 if self.device.type == "cuda" else on_cpu
