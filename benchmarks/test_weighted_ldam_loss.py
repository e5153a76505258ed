import pytest
import torch
import torch.nn.functional as F

from pgmwn_fast.ops import ldam_margins, weighted_ldam_loss

from .op_contest import assert_agree, contest, forward_and_backward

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


def make_inputs(rows, classes, device):
    torch.manual_seed(0)
    cosines = torch.empty(rows, classes, device=device).uniform_(-1, 1).requires_grad_()
    target = torch.randint(classes, (rows,), device=device)
    margins = ldam_margins(torch.randint(1, 1000, (classes,), device=device))
    return [cosines, target, margins, torch.rand(rows, device=device, requires_grad=True)]


@pytest.mark.parametrize(
    ("rows", "classes"),
    [(32, 229), (32, 953), (1024, 953), pytest.param(4096, 30_000, marks=pytest.mark.full)],
)
def test_forward_and_backward(compare, device, rows, classes):
    inputs = make_inputs(rows, classes, device)
    contest(compare, f"{rows:,} x {classes:,}", inputs, weighted_ldam_loss, eager, fusable)


@pytest.mark.parametrize(("rows", "classes"), [(32, 229), (1024, 953)])
def test_second_order(compare, device, rows, classes):
    """As in a meta step. `torch.compile` has no second derivative."""
    inputs = make_inputs(rows, classes, device)

    def gradient_of(loss):
        return lambda *inputs: torch.autograd.grad(loss(*inputs), inputs[0], create_graph=True)[0]

    ours, theirs = (forward_and_backward(gradient_of(loss), inputs) for loss in (weighted_ldam_loss, eager))
    assert_agree(ours, theirs)
    compare(f"{rows:,} x {classes:,}", ours, {"eager": theirs}, group="weighted_ldam_loss, second order")
