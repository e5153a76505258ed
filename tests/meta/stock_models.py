"""Small models, each with a feature that breaks a naive per-sample gradient."""

import torch
import torch.nn.functional as F
import transformers
from torch import nn

CLASSES, WIDTH = 4, 8


class Custom(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        self.head = nn.Linear(WIDTH, CLASSES)
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.head(self.function(self, x))


def dense():
    return nn.Linear(WIDTH, WIDTH)


def vectors(n):
    return torch.randn(n, WIDTH)


def sequences(n):
    return torch.randn(n, 6, WIDTH)  # as long as the usual batch, so that shapes cannot tell the axes apart


def images(n):
    return torch.randn(n, 2, 6, 6)


def tokens(n):
    return torch.randint(11, (n, int(torch.randint(3, 8, ()))))


def conv_net(norm, **options):
    return nn.Sequential(
        nn.Conv2d(2, 4, 3, **options),
        norm,
        nn.ReLU(inplace=True),
        nn.Conv2d(4, WIDTH, 2, stride=2, groups=2),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(WIDTH, CLASSES),
    )


def tied():
    model = Custom(lambda m, x: m.out(m.table(x).mean(1).tanh())[:, :WIDTH], table=nn.Embedding(11, WIDTH))
    model.out = nn.Linear(WIDTH, 11)
    model.out.weight = model.table.weight
    return model


def frozen():
    model = Custom(lambda m, x: m.c(m.b(m.a(x).tanh()).tanh()), a=dense(), b=dense(), c=dense())
    model.b.requires_grad_(False)
    model.c.weight.requires_grad_(False)
    return model


def frozen_batch_norm():
    norm = nn.BatchNorm2d(4).eval()
    norm.running_mean.normal_()
    return conv_net(norm)


def added_in_place(m, x):
    hidden = m.table(x)
    hidden += m.positions(torch.arange(x.shape[1], device=x.device)[None])
    return m.a(hidden).tanh().mean(1)


def with_class_token(m, x):
    hidden = torch.cat([m.token.expand(len(x), -1, -1), m.a(x)], dim=1) + m.positions
    return (m.gain * hidden).tanh().mean(1)


def gated(m, x):
    hidden = m.a(x)
    return (hidden * m.b(hidden.mean(1, keepdim=True)).sigmoid()).mean(1)


class Bert(nn.Module):
    def __init__(self):
        super().__init__()
        config = transformers.BertConfig(
            vocab_size=11,
            hidden_size=WIDTH,
            num_hidden_layers=2,
            num_attention_heads=2,
            intermediate_size=16,
            num_labels=CLASSES,
            initializer_range=0.3,
        )
        self.bert = transformers.BertForSequenceClassification(config)

    def forward(self, x):
        return self.bert(x, attention_mask=(x > 0) | (torch.arange(x.shape[1], device=x.device) == 0)).logits


# name: (model, inputs, whether the tape must serve every parameter)
STOCK_MODELS = {
    "mlp": (
        lambda: nn.Sequential(dense(), nn.ReLU(), nn.Dropout(0.2), nn.Linear(WIDTH, CLASSES)),
        vectors,
        True,
    ),
    "group norm": (lambda: conv_net(nn.GroupNorm(2, 4), padding="same"), images, True),
    "instance norm": (lambda: conv_net(nn.InstanceNorm2d(4, affine=True), bias=False), images, True),
    "reflected padding": (lambda: conv_net(nn.Identity(), padding=1, padding_mode="reflect"), images, True),
    "channels last": (lambda: conv_net(nn.Identity()).to(memory_format=torch.channels_last), images, True),
    "transposed convolution": (lambda: conv_net(nn.ConvTranspose2d(4, 4, 3, 2, 1, 1)), images, True),
    "batch norm": (lambda: conv_net(nn.BatchNorm2d(4)), images, False),
    "frozen batch norm": (frozen_batch_norm, images, True),
    "centred by hand": (
        lambda: Custom(lambda m, x: m.b(((h := m.a(x)) - h.mean(0)).tanh()), a=dense(), b=dense()),
        vectors,
        False,
    ),
    "batch mean added": (
        lambda: Custom(lambda m, x: ((h := m.a(x)) + h.tanh().mean(0)).tanh(), a=dense()),
        vectors,
        False,
    ),
    "rows shuffled": (lambda: Custom(lambda m, x: m.a(x.flip(0)).tanh().flip(0), a=dense()), vectors, False),
    "tied weights": (tied, tokens, True),
    "called twice": (
        lambda: Custom(lambda m, x: m.a(m.norm(m.a(m.norm(x)))), a=dense(), norm=nn.LayerNorm(WIDTH)),
        vectors,
        True,
    ),
    "frozen layers": (frozen, vectors, True),
    "unused layer": (lambda: Custom(lambda m, x: m.a(x), a=dense(), b=dense()), vectors, True),
    "in-place relu": (lambda: Custom(lambda m, x: m.a(x).relu_().mean(1), a=dense()), sequences, True),
    "sequence first": (
        lambda: Custom(
            lambda m, x: m.norm(m.a(x.transpose(0, 1))).mean(0), a=dense(), norm=nn.RMSNorm(WIDTH)
        ),
        sequences,
        True,
    ),
    "flattened": (
        lambda: Custom(lambda m, x: m.a(x.flatten(0, 1)).tanh().view_as(x).mean(1), a=dense()),
        sequences,
        True,
    ),
    "two views": (
        lambda: Custom(lambda m, x: torch.mul(*m.a(torch.cat([x, x.sin()])).chunk(2)), a=dense()),
        vectors,
        True,
    ),
    "multi-head attention": (
        lambda: Custom(
            lambda m, x: m.attention(h := m.a(x.transpose(0, 1)), h, h, need_weights=False)[0].mean(0),
            a=dense(),
            attention=nn.MultiheadAttention(WIDTH, 2),
        ),
        sequences,
        False,
    ),
    "lstm": (
        lambda: Custom(lambda m, x: m.lstm(x)[0][:, -1], lstm=nn.LSTM(WIDTH, WIDTH, batch_first=True)),
        sequences,
        False,
    ),
    "broadcast positions": (
        lambda: Custom(
            added_in_place,
            table=nn.Embedding(11, WIDTH, padding_idx=0),
            positions=nn.Embedding(9, WIDTH),
            a=dense(),
        ),
        tokens,
        True,
    ),
    "class token": (
        lambda: Custom(
            with_class_token,
            a=dense(),
            token=nn.Parameter(torch.randn(1, 1, WIDTH)),
            positions=nn.Parameter(torch.randn(1, 7, WIDTH)),
            gain=nn.Parameter(torch.randn(WIDTH)),
        ),
        sequences,
        True,
    ),
    "gate per sample": (lambda: Custom(gated, a=dense(), b=dense()), sequences, True),
    "used outside its module": (
        lambda: Custom(lambda m, x: m.a(x).tanh() @ m.a.weight, a=dense()),
        vectors,
        False,
    ),
    "spectral norm": (
        lambda: Custom(lambda m, x: m.a(x).tanh(), a=nn.utils.parametrizations.spectral_norm(dense())),
        vectors,
        True,
    ),
    "cosine table": (
        lambda: Custom(lambda m, x: F.linear(m.a(x), F.normalize(m.a(m.b.weight))), a=dense(), b=dense()),
        vectors,
        True,
    ),
    "bert": (Bert, tokens, True),
}
