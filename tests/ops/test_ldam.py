import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pgmwn_fast.ops import ldam_margins

from . import definitions
from .definitions import assert_matches, assert_near, value_and_gradients


def batch(rows, classes, dtype=torch.float32):
    logits = (2 * torch.rand(rows, classes) - 1).to(dtype)
    return logits, torch.randint(classes, (rows,)), torch.rand(classes) / 2, torch.rand(rows).to(dtype)


def check(backend, logits, target, margins, weight, floor=0.0, **options):
    assert_matches(
        lambda logits, weight: backend.ldam(logits, target, margins, weight, **options),
        lambda logits, weight: definitions.ldam(logits, target, margins, weight, **options),
        logits,
        weight,
        floor=floor,
    )


@pytest.mark.parametrize("shape", [(1, 2), (5, 16), (33, 229), (70, 953), (3, 9001), (600, 7)], ids=str)
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_matches_cross_entropy_of_shifted_logits(backend, dtype, shape, smoothing):
    check(backend, *batch(*shape, dtype), floor=1.0, label_smoothing=smoothing, reduction="none")


@given(
    rows=st.integers(1, 9),
    classes=st.integers(1, 70),
    scale=st.floats(0.1, 64),
    smoothing=st.sampled_from([0.0, 0.3, 1.0]),
    reduction=st.sampled_from(["mean", "sum", "none"]),
    seed=st.integers(0, 999),
)
def test_any_shape_and_setting(backend, rows, classes, scale, smoothing, reduction, seed):
    torch.manual_seed(seed)
    logits, target, margins, weight = batch(rows, classes, torch.float64)
    target[torch.rand(rows) < 0.2] = -100
    options = {"scale": scale, "label_smoothing": smoothing, "reduction": reduction}
    check(backend, logits, target, margins, weight, floor=1.0, **options)


@pytest.mark.parametrize("shape", [(3, 1), (33, 229), (4, 5001)], ids=str)
@pytest.mark.parametrize(("reduction", "smoothing"), [("mean", 0.0), ("none", 0.1)])
def test_the_second_derivative_of_a_meta_step(backend, dtype, shape, reduction, smoothing):
    logits, target, margins, weight = batch(*shape, dtype)
    target[0], logits[1, target[1] - 1] = -100, -torch.inf if shape[1] > 1 else 0
    upstream = torch.randn(shape[:1] if reduction == "none" else ())
    direction = torch.randn(shape[::-1]).to(dtype).T

    def second_derivatives(loss, *inputs):
        logits, weight, upstream = leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        value = loss(logits, target, margins, weight, label_smoothing=smoothing, reduction=reduction)
        (first,) = torch.autograd.grad(value, logits, upstream, create_graph=True)
        return torch.autograd.grad(first, leaves, direction.to(first.dtype))

    actual = second_derivatives(backend.ldam, logits, weight, upstream)
    expected = second_derivatives(definitions.ldam, logits.double(), weight.double(), upstream.double())
    for ours, theirs in zip(actual, expected, strict=True):
        assert_near(ours, theirs, floor=10.0)


def test_strided_inputs_and_a_column_of_weights(backend):
    logits, target, margins, weight = batch(38, 42)
    check(backend, logits.T[:19, ::2], target[::2] % 19, margins[:38:2], weight[::2, None])


def test_without_weights_and_with_narrow_targets(backend):
    logits, target, margins, _ = batch(9, 20)
    assert_matches(
        lambda logits: backend.ldam(logits, target.int(), margins),
        lambda logits: definitions.ldam(logits, target, margins),
        logits,
    )


def test_gradient_to_the_weight_alone_is_the_row_loss(backend):
    logits, target, margins, weight = batch(9, 20)
    backend.ldam(logits, target, margins, weight.requires_grad_(), reduction="sum").backward()
    assert_near(weight.grad, definitions.ldam(logits, target, margins, reduction="none"))


def test_margins_can_be_learned(backend):
    logits, target, margins, _ = batch(9, 20)
    assert_matches(
        lambda logits, margins: backend.ldam(logits, target, margins),
        lambda logits, margins: definitions.ldam(logits, target, margins),
        logits,
        margins,
    )


def test_an_ignored_row_gives_zero_whatever_it_holds_and_still_counts(backend):
    logits, target, margins, weight = batch(4, 20)
    expected = definitions.ldam(logits[2:], target[2:], margins, weight[2:], reduction="sum") / 4
    target[:2], logits[0], logits[1], weight[0] = -100, torch.nan, -torch.inf, torch.nan
    loss, *gradients = value_and_gradients(lambda x, w: backend.ldam(x, target, margins, w), logits, weight)
    assert_near(loss, expected)
    for gradient in gradients:
        assert not gradient[:2].any()


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_an_empty_batch_gives_zero(backend, reduction):
    logits, target, margins, _ = batch(0, 5)
    loss, gradient = value_and_gradients(
        lambda x: backend.ldam(x, target, margins, reduction=reduction), logits
    )
    assert torch.equal(loss, torch.zeros(0 if reduction == "none" else ()))
    assert gradient.shape == (0, 5)


def test_huge_logits(backend, dtype):
    logits, target, margins, weight = batch(16, 50, dtype)
    check(backend, 1e4 * logits, target, margins, weight, scale=1.0, reduction="none")
    # On a common offset, the margin decides the loss and must survive rounding.
    check(backend, 1e4 + logits, target, margins, weight, reduction="none")


def test_masked_classes(backend, dtype):
    logits, target, margins, weight = batch(16, 50, dtype)
    masked = torch.rand(16, 50) < 0.5
    masked[0] = True
    logits[masked.scatter(1, target[:, None], False)] = -torch.inf
    check(backend, logits, target, margins, weight, reduction="none")


def test_non_finite_losses_are_not_hidden(backend):
    logits, target, margins = torch.zeros(3, 40), torch.tensor([1, 1, 1]), torch.zeros(40)
    logits[0, 1], logits[1, 30], logits[2] = -torch.inf, torch.nan, -torch.inf
    losses = backend.ldam(logits, target, margins, reduction="none")
    torch.testing.assert_close(losses, torch.tensor([torch.inf, torch.nan, torch.nan]), equal_nan=True)


def test_a_margin_too_large_for_exp(backend):
    logits, target, _, weight = batch(8, 30)
    logits[torch.arange(8), target] = 2
    check(backend, logits, target, torch.full((30,), 9.0), weight, reduction="none")


@pytest.mark.parametrize("bad", [5, -1, 2**40])
def test_a_target_out_of_range_is_an_error(backend, bad):
    if backend.device == "cuda":
        pytest.skip("a device assert ends the process's use of CUDA; see test_cuda.py")
    with pytest.raises((IndexError, RuntimeError), match=str(bad)):
        backend.ldam(torch.zeros(2, 5), torch.tensor([0, bad]), torch.zeros(5))


def test_margins_follow_the_fourth_root_of_class_size():
    assert_near(ldam_margins([16, 1, 0, 81], max_margin=0.6), torch.tensor([0.3, 0.6, 0.6, 0.2]))
    assert ldam_margins(torch.tensor([0, 0])).tolist() == [0.5, 0.5]
    assert ldam_margins(torch.ones(2, dtype=torch.float64)).dtype == torch.float64
