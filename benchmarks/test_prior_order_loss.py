import pytest
import torch
import torch.nn.functional as F

from pgmwn_fast.ops import prior_order_loss

from .op_contest import contest

CATEGORIES = 229


def masked_means(scores, keys, target, within):
    allowed = (keys[:, :, None] > keys[:, None, :]) & ((target[:, None] == target) == within[:, None, None])
    penalties = torch.where(allowed, F.softplus(scores[:, :, None] - scores[:, None, :]), 0.0)
    return (penalties.sum((1, 2)) / allowed.sum((1, 2)).clamp(min=1)).sum()


@pytest.mark.parametrize("rows", [32, 256, 4096, pytest.param(16_384, marks=pytest.mark.full)])
def test_forward_and_backward(compare, device, rows):
    torch.manual_seed(0)
    target = torch.multinomial(1 / torch.arange(1.0, CATEGORIES + 1), rows, replacement=True).to(device)
    frequency, neighbour_distance = torch.rand(2, CATEGORIES, device=device)[:, target]
    keys = torch.stack([frequency, torch.randn(rows, device=device), neighbour_distance])
    scores = torch.randn(3, rows, device=device, requires_grad=True)
    within = torch.tensor([False, True, False], device=device)

    def eager(scores, keys, target):
        # All three at once saves launches; one at a time keeps the largest size within memory.
        if rows <= 4096:
            return masked_means(scores, keys, target, within) / 3
        return (
            sum(masked_means(scores[i, None], keys[i, None], target, within[i, None]) for i in range(3)) / 3
        )

    contest(compare, f"N = {rows:,}", [scores, keys, target], prior_order_loss, eager, eager)
