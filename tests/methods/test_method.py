"""Each formula of the paper, written out one row or one pair at a time."""

import itertools
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from pgmwn_fast.data.demo import demo_catalogue
from pgmwn_fast.data.tokens import tokenize
from pgmwn_fast.meta import PaperWeightNet, describe_items
from pgmwn_fast.methods.categorize import meta_chances
from pgmwn_fast.methods.history import RowHistory
from pgmwn_fast.methods.simcse import SimCSEJob, simcse_loss
from pgmwn_fast.ops._weighting.history import record_visits
from pgmwn_fast.training.job import StepOptions
from pgmwn_fast.training.loop import Loop
from tests.tiny import TOKENIZER, tiny_job, whole_batches


def cosine(a, b):
    return a @ b / a.norm() / b.norm()


def test_simcse_loss_is_equation_1():
    anchors, positives = torch.randn(2, 5, 7, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    terms = [[math.exp(cosine(anchor, other) / 0.05) for other in positives] for anchor in anchors]
    expected = np.mean([-math.log(row[i] / sum(row)) for i, row in enumerate(terms)])
    assert float(simcse_loss(anchors, positives)) == pytest.approx(expected, rel=1e-12)


def test_simcse_stage_learns_to_match_two_dropout_views(each_device):
    model = tiny_job("paper", device=each_device).reweighter.model
    job = SimCSEJob(model, tokenize(TOKENIZER, demo_catalogue(64).titles, 64), StepOptions(batch_size=16))
    for group in job.state.optimizers[0].param_groups:
        group["peak_lr"] = 3e-3  # the encoder is random, so it has far to go
    with Loop(job, 120, show_progress=False) as loop:
        losses = [loop.run(20) for _ in range(6)]
    assert losses[-1] < 0.5 * losses[0]
    assert loop.runner.use_graphs == (each_device.type == "cuda")


@torch.no_grad()
def test_paper_weight_net_is_equations_2_to_15():
    torch.manual_seed(3)
    items, categories = torch.randn(9, 6).double(), torch.randn(4, 6).double()
    target, counts = torch.tensor([0, 0, 0, 1, 1, 2, 2, 3, 3]), torch.tensor([9, 4, 4, 1])
    net = PaperWeightNet(6).double()
    with torch.enable_grad():
        found = net(describe_items(items, categories, target, counts))

    def through(layer, *parts):
        return layer(torch.cat([torch.as_tensor(part, dtype=torch.float64).reshape(-1) for part in parts]))

    weights, keys, scores, layers = [], [], [], net.weigher
    for item, j in zip(items, target.tolist(), strict=True):
        own, distance = categories[j], -cosine(item, categories[j])
        neighbour = min(-cosine(*categories[sorted([j, k])]) for k in range(4) if k != j)
        hidden = [
            through(layers.frequency, own, counts[j]).relu(),
            through(layers.neighbour, own, neighbour).relu(),
            through(layers.item, own, item, distance).relu(),
        ]
        weight = layers.out(through(layers.mix, *hidden).relu()).sigmoid()
        weights.append(weight)
        keys.append([counts[j], distance, neighbour])
        scores.append(
            [
                through(net.frequency_score, weight, own).sigmoid(),
                through(net.distance_score, weight, item, own).relu(),
                through(net.neighbour_score, weight, own).relu(),
            ]
        )
    penalties = []
    for prior, same_category in enumerate([False, True, False]):
        pairs = [
            F.binary_cross_entropy(
                (scores[b][prior] - scores[a][prior]).sigmoid(),
                (keys[a][prior] > keys[b][prior]).double()[None],
            )
            for a, b in itertools.permutations(range(9), 2)
            if (target[a] == target[b]) == same_category and keys[a][prior] != keys[b][prior]
        ]
        penalties.append(torch.stack(pairs).mean())
    torch.testing.assert_close(found.weights, torch.cat(weights))
    torch.testing.assert_close(found.penalty, sum(penalties) / 3)


@pytest.mark.parametrize("method", ["pgmwn-ce", "pgmwn-ldam"])
def test_paper_loss_is_equations_16_to_18(method):
    job = tiny_job("paper", dtype=torch.float64, method=method)
    model, (batch, _) = job.reweighter.model.eval(), whole_batches(job, job.prepare(0, 1))
    items, names = (
        model.head.second(model.head.first(x).relu()).relu()
        for x in (model.embed(batch.titles), model.head.names)
    )
    counts = job.objective.class_counts
    margins = 0.5 * (counts.min() / counts) ** 0.25 * (method == "pgmwn-ldam")
    logits = items @ names.T - F.one_hot(batch.target, len(counts)) * margins
    expected = F.cross_entropy(logits, batch.target, reduction="none")
    torch.testing.assert_close(job.objective.training_losses(model, batch)[0], expected)


def visit(history, rows, target, margins, probabilities):
    top = history.blend(rows, margins, probabilities)[1].topk(2)
    record_visits(history.tensors, rows, target, margins, top, fused=False)


def test_history_averages_margins_and_halves_old_predictions():
    history, rows = RowHistory(3, 2), torch.tensor([2])
    visit(history, rows, torch.tensor([0]), torch.tensor([4.0]), torch.tensor([[1.0, 0.0]]))
    visit(history, rows, torch.tensor([0]), torch.tensor([1.0]), torch.tensor([[0.0, 1.0]]))
    margins, probabilities = history.blend(rows, torch.tensor([1.0]), torch.tensor([[0.0, 1.0]]))
    assert margins.tolist() == [2.0]
    assert probabilities.tolist() == [[0.25, 0.75]]
    assert history.visits.tolist() == [0, 0, 2]


def test_a_category_that_is_not_yet_learned_is_not_taken_for_wrong():
    history, target, margins = (
        RowHistory(4, 2),
        torch.tensor([0, 0, 1, 1]),
        torch.tensor([-7.0, -9.0, 12.0, -8.0]),
    )
    visit(history, torch.arange(4), target, margins, torch.full((4, 2), 0.5))
    assert history.distances(margins, target).tolist() == [-1.0, 1.0, -12.0, 8.0]


@given(st.lists(st.integers(0, 5), min_size=1, max_size=60))
def test_meta_rows_are_the_better_half_drawn_by_the_root_of_size(labels):
    targets = np.array(labels)
    margins = np.random.default_rng(0).normal(size=len(targets))
    chances, roots = meta_chances(targets, margins), np.sqrt(np.bincount(targets))
    np.testing.assert_allclose(np.bincount(targets, chances), roots / roots.sum())
    for category in set(labels):
        own = targets == category
        np.testing.assert_array_equal(chances[own] > 0, margins[own] >= np.median(margins[own]))
