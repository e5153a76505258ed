"""`Reweighter` on stock modules against `higher`: same model, weight net, batches and optimizers."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
import transformers
from torch import nn

from pgmwn_fast import Reweighter
from pgmwn_fast.meta import LossWeightNet

from .peers import higher_step
from .workloads import bert_config, classifier_losses, padded_batch, titles


def image_losses(model, batch):
    return nn.functional.cross_entropy(model(batch[0]), batch[1], reduction="none")


def image_batches(device, *shape):
    return [
        (torch.randn(shape, device=device), torch.randint(10, shape[:1], device=device)) for _ in range(2)
    ]


def mlp(device):
    model = nn.Sequential(nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10))
    return model, image_losses, image_batches(device, 128, 784)


def conv_net(norm, device):
    layers = []
    for inputs, outputs in [(3, 32), (32, 64), (64, 128)]:
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), norm(outputs), nn.ReLU(), nn.MaxPool2d(2)]
    return (
        nn.Sequential(*layers, nn.Flatten(), nn.Linear(2048, 10)),
        image_losses,
        image_batches(device, 64, 3, 32, 32),
    )


def bert(shape, device):
    _, examples, names = titles()
    model = transformers.BertForSequenceClassification(bert_config(shape, 0.0, num_labels=len(names)))
    rows = np.random.default_rng(0).choice(len(examples.targets), (2, 32))
    return model, classifier_losses, [padded_batch(examples, part, device) for part in rows]


WORKLOADS = {
    "MLP, batch 128": mlp,
    "ConvNet, batch 64": partial(conv_net, nn.Identity),
    "ConvNet with GroupNorm": partial(conv_net, partial(nn.GroupNorm, 8)),
    "ConvNet with BatchNorm": partial(conv_net, nn.BatchNorm2d),
    "BERT, MiniLM-L6, batch 32": partial(bert, "MiniLM-L6"),
}


@pytest.mark.parametrize("name", WORKLOADS)
def test_reweighter_step(compare, device, name):
    torch.manual_seed(0)
    model, loss_fn, batches = WORKLOADS[name](device)
    pair = model.to(device), LossWeightNet().to(device)
    ours, theirs = (
        (
            model,
            torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9, fused=True),
            loss_fn,
            net,
            torch.optim.Adam(net.parameters(), fused=True),
        )
        for model, net in (pair, copy.deepcopy(pair))
    )
    our_step, their_step = partial(Reweighter(*ours).step, *batches), partial(higher_step, *theirs, *batches)

    our_step(), their_step()
    found, expected = (torch.cat([p.grad.flatten() for p in side[3].parameters()]) for side in (ours, theirs))
    assert (found - expected).norm() < 0.02 * expected.norm()

    is_slow = "BERT" in name and device.type == "cpu"
    compare(
        name,
        our_step,
        {"higher": their_step},
        group="Reweighter step",
        rounds=5 if is_slow else 16,
        warmup=3,
    )
