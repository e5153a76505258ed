"""A Meta-Weight-Net loop on `higher`, once on plain torch losses and once on the fused ops.

    pip install higher
    python examples/higher_loop.py

The data is synthetic: points around five centres, long-tailed, a fifth of their labels redrawn at random.
"""

from collections.abc import Callable

import higher
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pgmwn_fast.ops import ldam_margins, pairwise_order_loss, weighted_ldam_loss

CLASS_COUNTS = torch.tensor([400, 150, 60, 25, 10], dtype=torch.float64)
MARGINS = ldam_margins(CLASS_COUNTS)
FEATURES, BATCH_SIZE, STEPS = 16, 32, 30


def plain_loss(logits: Tensor, target: Tensor, weight: Tensor) -> Tensor:
    adjusted = logits - MARGINS * F.one_hot(target, len(MARGINS))
    return (weight[:, 0] * F.cross_entropy(adjusted, target, reduction="none")).mean()


def fused_loss(logits: Tensor, target: Tensor, weight: Tensor) -> Tensor:
    return weighted_ldam_loss(logits, target, MARGINS, weight, scale=1.0)


def plain_order_loss(score: Tensor, key: Tensor) -> Tensor:
    return F.softplus(score[:, None] - score)[key[:, None] > key].mean()


def train(loss: Callable[..., Tensor], order_loss: Callable[..., Tensor]) -> Tensor:
    """Returns the parameters of both networks after each step, [steps, parameters]."""
    torch.manual_seed(0)
    classes = len(CLASS_COUNTS)
    centres = torch.randn(classes, FEATURES, dtype=torch.float64)
    model = nn.Sequential(nn.Linear(FEATURES, 32), nn.ReLU(), nn.Linear(32, classes)).double()
    weight_net = nn.Sequential(nn.Linear(1, 16), nn.ReLU(), nn.Linear(16, 1), nn.Sigmoid()).double()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    meta_optimizer = torch.optim.Adam(weight_net.parameters(), lr=1e-2)

    def draw(class_shares: Tensor, noise: float) -> tuple[Tensor, Tensor]:
        truth = torch.multinomial(class_shares, BATCH_SIZE, replacement=True)
        labels = torch.where(torch.rand(BATCH_SIZE) < noise, torch.randint_like(truth, classes), truth)
        return centres[truth] + torch.randn_like(centres[truth]), labels

    def weigh(logits: Tensor, labels: Tensor) -> Tensor:
        return weight_net(F.cross_entropy(logits.detach(), labels, reduction="none")[:, None])

    trajectory = []
    for _ in range(STEPS):
        points, labels = draw(CLASS_COUNTS, noise=0.2)
        meta_points, meta_labels = draw(torch.ones(classes), noise=0.0)

        # The meta loss reaches the weights through the virtual step: a second derivative of `loss`.
        with higher.innerloop_ctx(model, optimizer) as (virtual_model, virtual_optimizer):
            logits = virtual_model(points)
            weight = weigh(logits, labels)
            virtual_optimizer.step(loss(logits, labels, weight))
            meta_loss = F.cross_entropy(virtual_model(meta_points), meta_labels)
            # The prior: rows of frequent classes should weigh less.
            meta_loss = meta_loss + 0.1 * order_loss(weight[:, 0], CLASS_COUNTS[labels])
            meta_optimizer.zero_grad()
            meta_loss.backward()
        meta_optimizer.step()

        logits = model(points)
        optimizer.zero_grad()
        loss(logits, labels, weigh(logits, labels).detach()).backward()
        optimizer.step()
        trajectory.append(
            nn.utils.parameters_to_vector([*model.parameters(), *weight_net.parameters()]).detach()
        )
    return torch.stack(trajectory)


if __name__ == "__main__":
    gap = (train(fused_loss, pairwise_order_loss) - train(plain_loss, plain_order_loss)).abs().max()
    print(f"largest difference in any parameter over {STEPS} steps: {gap:.1e}")
