"""`Reweighter` in a plain loop: a small ConvNet on generated images, 40% of them with a wrong label.

The examples `reweighted_trainer.py` and `reweighted_accelerate.py` take their task from here.
"""

import torch
import torch.nn.functional as F
from torch import nn

from pgmwn_fast import Reweighter

CLASSES, ROWS, STEPS, BATCH = 4, 1024, 150, 64


def stripes(count):
    """Noisy 12 x 12 images of stripes. The class is their angle."""
    labels = torch.randint(CLASSES, (count,))
    angle = (labels * torch.pi / CLASSES).view(-1, 1, 1)
    y, x = torch.meshgrid(torch.arange(12), torch.arange(12), indexing="ij")
    waves = torch.sin(1.5 * (x * angle.cos() + y * angle.sin()) + 6 * torch.rand(count, 1, 1))
    return {"images": (waves + 0.8 * torch.randn_like(waves)).unsqueeze(1), "labels": labels}


class Task:
    """The same data, model and optimizer every time."""

    def __init__(self):
        torch.manual_seed(0)
        self.noisy, self.trusted, self._test = stripes(ROWS), stripes(BATCH), stripes(1000)
        self.is_wrong = torch.rand(ROWS) < 0.4
        self.noisy["labels"] = (
            self.noisy["labels"] + self.is_wrong * torch.randint(1, CLASSES, (ROWS,))
        ) % CLASSES
        self.model = nn.Sequential(
            *(nn.Conv2d(1, 16, 3), nn.GroupNorm(4, 16), nn.ReLU(), nn.Conv2d(16, 16, 3, stride=2), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(256, CLASSES)),
        )
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.03, momentum=0.9)

    def draw(self, size):
        rows = torch.randint(ROWS, (size,))
        return {name: column[rows] for name, column in self.noisy.items()}

    def accuracy(self):
        chosen = self.model.cpu()(self._test["images"]).argmax(1)
        return float((chosen == self._test["labels"]).float().mean())


def loss_fn(model, batch):
    return F.cross_entropy(model(batch["images"]), batch["labels"], reduction="none")


def train(reweight):
    task = Task()
    reweighter = Reweighter(task.model, task.optimizer, loss_fn) if reweight else None
    for _ in range(STEPS):
        if reweighter:
            reweighter.step(task.draw(BATCH), meta_batch=task.trusted)
        else:
            task.optimizer.zero_grad()
            loss_fn(task.model, task.draw(BATCH)).mean().backward()
            task.optimizer.step()
    if reweighter:
        weights = reweighter.weight_net(loss_fn(task.model, task.noisy).detach()[:, None])
        assert weights[task.is_wrong].mean() < 0.3 * weights[~task.is_wrong].mean()
    return task.accuracy()


def compare(train):
    plain, reweighted = train(reweight=False), train(reweight=True)
    print(f"test accuracy: {plain:.1%} plain, {reweighted:.1%} reweighted")
    assert reweighted > max(plain + 0.05, 0.9)


if __name__ == "__main__":
    compare(train)
