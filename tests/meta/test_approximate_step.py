"""The step under `meta_parameters`, against the same step written out with autograd."""

import copy
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from pgmwn_fast.meta import LossWeightNet, Reweighter
from tests.second_order import flat, relative_error
from tests.tiny import tiny_job

RATE, SAMPLES = 0.1, 6


def loss_fn(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1], reduction="none")


def written_out(model, net, batch, meta_batch):
    chosen, losses = list(model[-1].parameters()), loss_fn(model, batch)
    direction = flat(torch.autograd.grad(loss_fn(model, meta_batch).mean(), chosen))
    dots = torch.stack(
        [flat(torch.autograd.grad(loss, chosen, retain_graph=True)) @ direction for loss in losses]
    )
    (-RATE * net(losses.detach()[:, None])[:, 0] * dots).mean().backward()
    torch.optim.SGD(net.parameters(), lr=1.0).step()
    (net(losses.detach()[:, None])[:, 0].detach() * losses).mean().backward()
    torch.optim.SGD(model.parameters(), lr=RATE).step()


def test_the_weights_learn_from_the_chosen_parameters_and_the_update_reaches_all():
    torch.manual_seed(0)
    modules = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3)).double(), LossWeightNet().double()
    (model, net), twins = copy.deepcopy(modules), copy.deepcopy(modules)
    batches = [(torch.randn(SAMPLES, 5).double(), torch.randint(3, (SAMPLES,))) for _ in range(2)]
    optimizers = torch.optim.SGD(model.parameters(), lr=RATE), torch.optim.SGD(net.parameters(), lr=1.0)
    reweighter = Reweighter(
        model, optimizers[0], loss_fn, net, optimizers[1], meta_parameters=model[-1].parameters()
    )
    reweighter.step(*batches)
    written_out(*twins, *batches)
    for before, *both in zip(modules, (model, net), twins, strict=True):
        assert relative_error(*(flat(part.parameters()) - flat(before.parameters()) for part in both)) < 1e-9


@pytest.mark.parametrize("fails", [False, True])
def test_the_meta_batch_keeps_no_graph_below_the_chosen_parameters(fails):
    model, has_graph = nn.Sequential(nn.Linear(5, 7), nn.Linear(7, 3)), []
    model[0].bias.requires_grad_(False)
    model[0].register_forward_hook(lambda layer, inputs, output: has_graph.append(output.requires_grad))
    optimizer = torch.optim.SGD(model.parameters(), lr=RATE)
    reweighter = Reweighter(model, optimizer, loss_fn, meta_parameters=model[1].parameters())
    inputs, targets = torch.randn(SAMPLES, 5), torch.randint(3, (SAMPLES,))
    with pytest.raises(IndexError) if fails else nullcontext():
        reweighter.step((inputs, targets), (inputs, targets + 3 * fails))
    assert has_graph == [True, False]
    assert [parameter.requires_grad for parameter in model.parameters()] == [True, False, True, True]


@pytest.mark.parametrize(
    ("changes", "is_exact"),
    [
        ({}, False),
        ({"meta_every": 1}, True),
        ({"recipe": "paper", "meta_every": 4}, True),
        ({"method": "mwnet-ce"}, True),
    ],
)
def test_only_the_default_recipes_occasional_meta_steps_are_approximate(changes, is_exact, monkeypatch):
    exact_steps, meta_step = [], Reweighter._meta_step
    monkeypatch.setattr(
        Reweighter, "_meta_step", lambda *arguments: exact_steps.append(1) or meta_step(*arguments)
    )
    job = tiny_job(**changes)
    job.step(job.prepare(0, 1))
    assert bool(exact_steps) == is_exact and job.reweighter.mean_square.mass + ("recipe" in changes) > 0
