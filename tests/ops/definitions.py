"""Each op written the obvious way, apart from the package's own references, and a way to compare."""

import torch
import torch.nn.functional as F

# Relative to the largest expected magnitude.
TOLERANCES = {torch.float64: 1e-12, torch.float32: 1e-5, torch.bfloat16: 8e-3, torch.float16: 1e-3}


def ldam(logits, target, margins, weight=None, *, scale=30.0, label_smoothing=0.0, reduction="mean"):
    is_target = target[:, None] == torch.arange(logits.shape[1], device=logits.device)
    adjusted = scale * (logits - margins * is_target)
    losses = F.cross_entropy(adjusted, target, reduction="none", label_smoothing=label_smoothing)
    if weight is not None:
        losses = losses * weight.flatten()
    return {"none": losses, "sum": losses.sum(), "mean": losses.mean()}[reduction]


def pairwise(score, key, group=None, *, pairs="all"):
    first, second = (key[:, None] > key[None, :]).nonzero().unbind(1)
    if pairs != "all":
        kept = (group[first] == group[second]) == (pairs == "within")
        first, second = first[kept], second[kept]
    return -F.logsigmoid(score[second] - score[first]).sum() / max(len(first), 1)


def prior(scores, keys, target, *, coefficients=(1 / 3, 1 / 3, 1 / 3)):
    orders = zip(coefficients, scores, keys, ("across", "within", "across"), strict=True)
    return sum(factor * pairwise(score, key, target, pairs=pairs) for factor, score, key, pairs in orders)


def nearest(embeddings, rows=None):
    unit = embeddings / embeddings.norm(dim=1, keepdim=True)
    itself = torch.eye(len(unit), dtype=torch.bool, device=unit.device)
    distance, index = (-unit @ unit.T).masked_fill(itself, torch.inf).min(1)
    return (distance, index) if rows is None else (distance[rows], index[rows])


def value_and_gradients(function, *inputs):
    """The value, and its gradients under an upstream gradient that differs from row to row."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    value = function(*leaves)
    upstream = 0.75 - torch.arange(value.numel(), device=value.device).view(value.shape) % 7 / 4
    return value.detach(), *torch.autograd.grad(value, leaves, upstream.to(value.dtype))


def assert_near(actual, expected, floor=0.0):
    """Within the tolerance of `actual`'s dtype, of the largest expected magnitude or of `floor`."""
    largest = float(expected.detach().nan_to_num(0, 0, 0).abs().max()) if expected.numel() else 0.0
    tolerance = TOLERANCES[actual.dtype] * max(largest, floor)
    torch.testing.assert_close(actual.double(), expected.double(), rtol=0, atol=tolerance)


def assert_matches(function, definition, *inputs, floor=0.0):
    """Compares value and gradients with the definition's in float64."""
    actual = value_and_gradients(function, *inputs)
    expected = value_and_gradients(definition, *(tensor.double() for tensor in inputs))
    assert actual[0].dtype == torch.promote_types(inputs[0].dtype, torch.float32)
    for ours, theirs in zip(actual, expected, strict=True):
        assert_near(ours, theirs, floor)
