import pytest
import torch
import torch.nn.functional as F

from pgmwn_fast.ops import nearest_category_distance

from .op_contest import contest, forward_and_backward

WIDTH = 768


def ours(embeddings):
    return nearest_category_distance(embeddings)[0]


def eager(embeddings):
    """Searches without autograd, so that the backward pass has no C x C product."""
    unit = F.normalize(embeddings, dim=1)
    with torch.no_grad():
        cosines = unit @ unit.T
        cosines.diagonal().fill_(-torch.inf)
        nearest = cosines.max(1).indices
    return -(unit * unit.index_select(0, nearest)).sum(1)


def make_table(categories, device):
    """Categories come in loose pairs, so that rounding cannot make contenders pick different neighbours."""
    torch.manual_seed(0)
    centres = torch.randn(categories // 2, WIDTH, device=device)
    table = centres[torch.randperm(categories, device=device) % len(centres)]
    return table.add_(torch.randn_like(table)).requires_grad_()


@pytest.mark.parametrize("categories", [229, 953, pytest.param(10_000, marks=pytest.mark.full)])
def test_forward_and_backward(compare, device, categories):
    contest(compare, f"C = {categories:,}", [make_table(categories, device)], ours, eager, eager)


@pytest.mark.full
def test_memory_at_100_000_categories(compare, device):
    """No peer runs: the full matrix would take 40 GB."""
    table = make_table(100_000, device)
    rows = torch.arange(0, len(table), 997, device=device)
    expected = nearest_category_distance(table.detach(), rows, impl="torch")[0]
    run = forward_and_backward(ours, [table])
    torch.testing.assert_close(run()[0][rows], expected)
    peak = compare("C = 100,000", run, {}, rounds=1, warmup=0).ours.peak_bytes
    # The gradient is the one copy of the input.
    assert peak is None or peak < table.nbytes + 256e6
