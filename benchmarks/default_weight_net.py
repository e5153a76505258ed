"""Scores `Reweighter` with all its defaults beside plain training, on images, text and a table.

    python -m benchmarks.default_weight_net [--seeds 10] [--text FILE]

Half of the labels are redrawn, or none. 60 rows with true labels are the meta batch. The images are scikit-learn's
digits, and the table is generated. The text is the 10 largest categories of a labelled file, or the demo catalogue.
"""

import argparse
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits, make_classification
from sklearn.feature_extraction.text import CountVectorizer
from torch import nn

from pgmwn_fast import Reweighter
from pgmwn_fast.data.catalogue import read_catalogue
from pgmwn_fast.data.demo import demo_catalogue

STEPS, BATCH, META_ROWS, CLASSES = 800, 64, 60, 10
OPTIMIZERS = {
    "SGD": partial(torch.optim.SGD, lr=0.05, momentum=0.9, weight_decay=5e-4, fused=True),
    "AdamW": partial(torch.optim.AdamW, lr=3e-3, fused=True),
}


def mlp(inputs, width=128):
    return nn.Sequential(
        nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, CLASSES)
    )


def images(_):
    x, y = load_digits(return_X_y=True)

    def conv_net():
        return nn.Sequential(
            *(nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 3), nn.ReLU(), nn.Flatten()),
            *(nn.Linear(256, 64), nn.ReLU(), nn.Linear(64, CLASSES)),
        )

    return (x / 8 - 0.6).reshape(-1, 1, 8, 8), y, conv_net


def text(path):
    data = read_catalogue(path) if path else demo_catalogue()
    _, labels, sizes = np.unique(data.labels, return_inverse=True, return_counts=True)
    labels = np.argsort(np.argsort(-sizes))[labels]
    titles = np.array(data.titles)[labels < CLASSES]
    x = CountVectorizer(binary=True, max_features=500).fit_transform(titles).toarray()
    return x, labels[labels < CLASSES], partial(mlp, x.shape[1], 64)


def table(_):
    x, y = make_classification(
        2000, 30, n_informative=15, n_classes=CLASSES, class_sep=2.5, flip_y=0, random_state=0
    )
    return x / x.std(0), y, partial(mlp, 30)


def losses(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1], reduction="none")


def accuracy(task, optimizer, noise, seed, make=None):
    """Trains with the reweighter that `make` gives, or plainly, and returns the test accuracy in percent."""
    torch.manual_seed(seed)
    x, y, model = torch.tensor(task[0]).float(), torch.tensor(task[1]), task[2]()
    meta, test, train = torch.randperm(len(y)).tensor_split([META_ROWS, META_ROWS + len(y) // 4])
    given = y.where(torch.rand(len(y)) >= noise, torch.randint_like(y, CLASSES))
    batches, optimizer = (
        train[torch.randint(len(train), (STEPS, BATCH))],
        OPTIMIZERS[optimizer](model.parameters()),
    )
    reweighter = make and make(model, optimizer, losses)
    for rows in batches:
        if reweighter:
            reweighter.step((x[rows], given[rows]), (x[meta], y[meta]))
        else:
            optimizer.zero_grad()
            losses(model, (x[rows], given[rows])).mean().backward()
            optimizer.step()
    return 100 * float((model(x[test]).argmax(1) == y[test]).float().mean())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--text", type=Path)
    arguments = parser.parse_args()
    for load, optimizer, noise in product((images, text, table), OPTIMIZERS, (0.5, 0.0)):
        task = load(arguments.text)
        plain, ours = (
            np.array([accuracy(task, optimizer, noise, seed, make) for seed in range(arguments.seeds)])
            for make in (None, Reweighter)
        )
        figures = f"plain {plain.mean():.1f}, ours {ours.mean():.1f}, smallest gain {min(ours - plain):.1f}"
        print(f"{load.__name__}, {optimizer}, {noise:.0%} redrawn: {figures}", flush=True)


if __name__ == "__main__":
    main()
