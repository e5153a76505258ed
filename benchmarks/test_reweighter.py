"""`Reweighter` on stock modules against `higher`: same model, weight net, batches and optimizers."""

import copy
from functools import partial
from itertools import pairwise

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


def title_batches(size, device):
    _, examples, _ = titles()
    rows = np.random.default_rng(0).choice(len(examples.targets), (2, size))
    return [padded_batch(examples, part, device) for part in rows]


def bert(shape, device):
    model = transformers.BertForSequenceClassification(bert_config(shape, 0.0, num_labels=len(titles()[2])))
    return model, classifier_losses, title_batches(32, device)


class ResidualBlock(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.added, stride = outputs - inputs, outputs // inputs
        self.layers = nn.Sequential(
            *(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()),
            *(nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)),
        )

    def forward(self, x):
        shortcut = nn.functional.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, 0, self.added)) if self.added else x
        return (self.layers(x) + shortcut).relu()


def resnet_32(device):
    """He et al.'s network for CIFAR, with Meta-Weight-Net's batch size."""
    widths = [16] * 6 + [32] * 5 + [64] * 5
    model = nn.Sequential(
        *(nn.Conv2d(3, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.ReLU()),
        *(ResidualBlock(*pair) for pair in pairwise(widths)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)),
    )
    return model, image_losses, image_batches(device, 100, 3, 32, 32)


def sequence_losses(model, batch):
    ids, mask, _ = batch
    logits = model(ids, attention_mask=mask).logits[:, :-1]
    by_token = nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten(), reduction="none")
    return (by_token.view(len(ids), -1) * mask[:, 1:]).sum(1) / mask[:, 1:].sum(1)


def gpt2(device):
    no_dropout = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    config = transformers.GPT2Config(
        vocab_size=8192,
        n_embd=256,
        n_layer=4,
        n_head=4,
        use_cache=False,
        bos_token_id=0,
        eos_token_id=0,
        **no_dropout,
    )
    batches = [(ids % 8192, mask, None) for ids, mask, _ in title_batches(16, device)]
    return transformers.GPT2LMHeadModel(config), sequence_losses, batches


WORKLOADS = {
    "MLP, batch 128": mlp,
    "ConvNet, batch 64": partial(conv_net, nn.Identity),
    "ConvNet with GroupNorm": partial(conv_net, partial(nn.GroupNorm, 8)),
    "ConvNet with BatchNorm": partial(conv_net, nn.BatchNorm2d),
    "ResNet-32, batch 100": resnet_32,
    "ResNet-32, ours in channels_last": resnet_32,  # `higher` is twice as slow in that layout
    "GPT-2, 4 layers, batch 16": gpt2,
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
    if "channels_last" in name:
        model.to(memory_format=torch.channels_last)
    our_step, their_step = partial(Reweighter(*ours).step, *batches), partial(higher_step, *theirs, *batches)

    our_step(), their_step()
    found, expected = (torch.cat([p.grad.flatten() for p in side[3].parameters()]) for side in (ours, theirs))
    assert (found - expected).norm() < 0.02 * expected.norm()

    is_slow = name.startswith(("BERT", "ResNet")) and device.type == "cpu"
    compare(
        name,
        our_step,
        {"higher": their_step},
        group="Reweighter step",
        rounds=5 if is_slow else 16,
        warmup=1,
    )
