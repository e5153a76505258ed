import pytest
import torch
import torch.nn.functional as F

from pgmwn_fast.ops import ldam_margins, weighted_ldam_loss

from .op_contest import contest

SCALE = 30.0


def eager(logits, target, margins, weight):
    """Touches only the target's logit, and scales in place."""
    adjusted = logits.scatter_add(1, target[:, None], -margins[target, None]).mul_(SCALE)
    return (F.cross_entropy(adjusted, target, reduction="none") * weight).mean()


def fusable(logits, target, margins, weight):
    """Element-wise, which the compiler fuses into the softmax where it cannot fuse a scatter."""
    is_target = target[:, None] == torch.arange(logits.shape[1], device=logits.device)
    adjusted = SCALE * torch.where(is_target, logits - margins, logits)
    return (F.cross_entropy(adjusted, target, reduction="none") * weight).mean()


@pytest.mark.parametrize(
    ("rows", "classes"),
    [(32, 229), (32, 953), (1024, 953), pytest.param(4096, 30_000, marks=pytest.mark.full)],
)
def test_forward_and_backward(compare, device, rows, classes):
    torch.manual_seed(0)
    cosines = torch.empty(rows, classes, device=device).uniform_(-1, 1).requires_grad_()
    target = torch.randint(classes, (rows,), device=device)
    margins = ldam_margins(torch.randint(1, 1000, (classes,), device=device))
    weight = torch.rand(rows, device=device, requires_grad=True)
    inputs = [cosines, target, margins, weight]
    contest(compare, f"{rows:,} x {classes:,}", inputs, weighted_ldam_loss, eager, fusable)
