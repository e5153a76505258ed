"""The modules, and the calls that docs/ops.md gives for replacing other projects' losses."""

import pytest
import torch
import torch.nn.functional as F

from pgmwn_fast import ops

from . import definitions
from .definitions import assert_matches, assert_near

COUNTS = torch.tensor([500, 120, 31, 7, 2], dtype=torch.float64)


@pytest.fixture
def batch(each_device):
    logits, weight = (
        torch.rand(shape, dtype=torch.float64, device=each_device) for shape in [(12, 5), (12, 1)]
    )
    return logits, torch.randint(5, (12,), device=each_device), weight


def test_meta_weight_nets_weighted_cross_entropy(batch):
    logits, target, weight = batch

    def theirs(logits, weight):
        costs = F.cross_entropy(logits, target, reduction="none")[:, None]
        return (costs * weight).sum() / len(costs)

    no_margins = logits.new_zeros(5)
    assert_matches(
        lambda x, w: ops.weighted_ldam_loss(x, target, no_margins, w, scale=1.0), theirs, logits, weight
    )


def test_ldam_with_deferred_reweighting(batch, each_device):
    logits, target, _ = batch
    margins = COUNTS.to(each_device) ** -0.25
    margins *= 0.5 / margins.max()
    criterion = ops.WeightedLDAMLoss(COUNTS, max_margin=0.5, scale=30.0).to(each_device)
    for class_weight in (None, (1 - 0.9999) / (1 - 0.9999 ** COUNTS.to(each_device))):
        criterion.class_weight = class_weight
        assert_matches(
            lambda x: criterion(x, target),
            lambda x: F.cross_entropy(
                30 * (x - margins * F.one_hot(target, 5)), target, criterion.class_weight
            ),
            logits,
        )


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_class_weights_follow_torchs_rules(batch, each_device, reduction, smoothing):
    logits, target, _ = batch
    target[3] = -100
    class_weight = torch.rand(5, dtype=torch.float64, device=each_device)
    options = {"label_smoothing": smoothing, "reduction": reduction}
    criterion = ops.WeightedLDAMLoss(COUNTS, 0, scale=1, class_weight=class_weight, **options).to(each_device)
    assert_matches(
        lambda x: criterion(x, target), lambda x: F.cross_entropy(x, target, class_weight, **options), logits
    )


def test_row_weights_multiply_class_weights(batch, each_device):
    logits, target, weight = batch
    options = {"class_weight": torch.rand(5), "label_smoothing": 0.1}
    criterion = ops.WeightedLDAMLoss(COUNTS, scale=2, reduction="none", **options).to(each_device)
    assert_near(criterion(logits, target, weight), criterion(logits, target) * weight[:, 0])
    assert torch.autograd.gradgradcheck(
        lambda x, w: criterion(x, target, w), (logits.requires_grad_(), weight.requires_grad_())
    )


def test_class_weights_with_no_counted_row_give_zero():
    criterion = ops.WeightedLDAMLoss(COUNTS, class_weight=torch.ones(5))
    assert criterion(torch.zeros(2, 5), torch.full((2,), -100)) == 0


def test_order_modules_keep_their_settings():
    scores, keys, target = torch.randn(3, 20), torch.randn(3, 20), torch.randint(3, (20,))
    within = definitions.pairwise(scores[1], keys[1], target, pairs="within")
    assert_near(ops.PairwiseOrderLoss("within")(scores[1], keys[1], target), within)
    assert_near(ops.PriorOrderLoss((0, 2, 0))(scores, keys, target), 2 * within)
