"""Meta-Weight-Net with `Reweighter`: a small ConvNet on generated images, 40% of them with a wrong label."""

import torch
import torch.nn.functional as F
from torch import nn

from pgmwn_fast import Reweighter

CLASSES, STEPS, BATCH = 4, 400, 64


def stripes(count):
    """Noisy 12 x 12 images of stripes. The class is their angle."""
    labels = torch.randint(CLASSES, (count,))
    angle = (labels * torch.pi / CLASSES).view(-1, 1, 1)
    y, x = torch.meshgrid(torch.arange(12), torch.arange(12), indexing="ij")
    waves = torch.sin(1.5 * (x * angle.cos() + y * angle.sin()) + 6 * torch.rand(count, 1, 1))
    return (waves + 0.8 * torch.randn_like(waves)).unsqueeze(1), labels


def loss_fn(model, batch):
    images, labels = batch
    return F.cross_entropy(model(images), labels, reduction="none")


def main():
    torch.manual_seed(0)
    (images, labels), trusted, (test_images, test_labels) = stripes(1024), stripes(BATCH), stripes(1000)
    is_wrong = torch.rand(len(labels)) < 0.4
    labels = labels.where(~is_wrong, (labels + torch.randint_like(labels, 1, CLASSES)) % CLASSES)
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 3), nn.GroupNorm(4, 16), nn.ReLU(), nn.Conv2d(16, 16, 3, stride=2), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(256, CLASSES)),
    )

    optimizer = torch.optim.SGD(model.parameters(), lr=0.03)
    reweighter = Reweighter(model, optimizer, loss_fn)
    for _ in range(STEPS):
        rows = torch.randint(len(labels), (BATCH,))
        reweighter.step((images[rows], labels[rows]), meta_batch=trusted)

    weights = reweighter.step((images, labels)).weights
    return {
        "test accuracy": float((model(test_images).argmax(1) == test_labels).float().mean()),
        "mean weight of right labels": float(weights[~is_wrong].mean()),
        "mean weight of wrong labels": float(weights[is_wrong].mean()),
    }


if __name__ == "__main__":
    for name, value in main().items():
        print(f"{name}: {value:.3f}")
