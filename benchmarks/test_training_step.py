"""The trainer's step against `higher` and plain `transformers`: same encoder, batches, precision and dropout.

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

from pgmwn_fast.meta import LossWeightNet
from pgmwn_fast.models.classifier import Classifier
from pgmwn_fast.models.heads import CosineHead
from pgmwn_fast.models.loading import wrap_encoder
from pgmwn_fast.recipes import Recipe
from pgmwn_fast.settings import Settings
from pgmwn_fast.tasks.categorize import CategorizeJob
from pgmwn_fast.training.hardware import mixed_precision
from pgmwn_fast.training.loop import Loop

from .peers import higher_step, plain_step
from .workloads import bert_config, classifier_losses, padded_batch, titles

SHAPES = ["MiniLM-L6", pytest.param("bert-base", marks=pytest.mark.full)]
ENDLESS = 10**6


class Contest:
    """Our job and a stock classifier on copies of one encoder. Step k has the same rows on both sides."""

    def __init__(self, shape, device, recipe):
        source, self.examples, names = titles()
        self.device, precision = device, mixed_precision(device)
        self.case = f"{shape}, {source}, {str(precision or torch.float32).removeprefix('torch.')}"
        torch.manual_seed(0)
        config = bert_config(shape, recipe.dropout, num_labels=len(names))
        self.stock = transformers.BertForSequenceClassification(config).to(device)
        self.optimizer = torch.optim.AdamW(self.stock.parameters(), lr=recipe.encoder_rate, fused=True)
        self.loss_fn = partial(classifier_losses, precision=precision)

        encoder = wrap_encoder(copy.deepcopy(self.stock.bert), recipe.pooling)
        encoder.train_only_tokens(np.concatenate([self.examples.tokens.ids, names.ids]))
        model = Classifier(encoder, CosineHead(len(names), encoder.width)).to(device)
        model.precision = precision
        self.job = CategorizeJob(model, self.examples, names, Settings(recipe))
        self._check_embeddings(model)
        self.loop = Loop(self.job, ENDLESS, show_progress=False)
        if self.job.use_graphs:  # capture the usual sizes first; a run pays for that once
            self.loop.run(200)
            assert self.loop.runner.use_graphs
        self.peer_steps = itertools.count(self.job.state.step)

    @torch.no_grad()
    def _check_embeddings(self, model):
        rows = self.job.batch_rows(0)
        ids, mask, _ = self.batch(rows)
        states = self.stock.eval().bert(ids, attention_mask=mask).last_hidden_state
        expected = (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        found = model.embed(self.job.pack(self.examples.tokens.select(rows))[0].to(self.device))
        assert (found - expected).norm() < 0.02 * expected.norm()
        self.stock.train()

    def batch(self, rows):
        return padded_batch(self.examples, rows, self.device)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("soft_labels", [True, False], ids=["default recipe", "hard labels"])
def test_exact_step(compare, device, shape, soft_labels):
    contest = Contest(
        shape, device, replace(Recipe(), meta_every=1, token_dropout=0.0, soft_labels=soft_labels)
    )
    weight_net = LossWeightNet().to(device)
    weight_optimizer = torch.optim.Adam(weight_net.parameters(), fused=True)

    def with_higher():
        step = next(contest.peer_steps)
        batches = map(contest.batch, (contest.job.batch_rows(step), contest.job.meta_rows(step)))
        higher_step(contest.stock, contest.optimizer, contest.loss_fn, weight_net, weight_optimizer, *batches)

    case = contest.case + ("" if soft_labels else ", hard labels")
    rounds = 30 if device.type == "cuda" else 5
    compare(
        case,
        lambda: contest.loop.run(1),
        {"higher": with_higher},
        group="exact meta step",
        rounds=rounds,
        warmup=1,
    )


@pytest.mark.parametrize("shape", SHAPES)
def test_default_training(compare, device, shape):
    contest = Contest(shape, device, Recipe(token_dropout=0.0))
    cycle = contest.job.recipe.meta_every

    def with_transformers():
        for step in itertools.islice(contest.peer_steps, cycle):
            plain_step(
                contest.optimizer, contest.loss_fn(contest.stock, contest.batch(contest.job.batch_rows(step)))
            )

    peers, group = {"transformers": with_transformers}, f"default training, {cycle} steps"
    rounds = 20 if device.type == "cuda" else 2
    compare(contest.case, lambda: contest.loop.run(cycle), peers, group=group, rounds=rounds, warmup=1)
