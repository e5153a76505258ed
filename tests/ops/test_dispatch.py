"""The choice of back end, the check on kernels, and the errors for bad arguments."""

import re
from types import SimpleNamespace

import pytest
import torch
from torch import zeros

from pgmwn_fast import ops
from pgmwn_fast.ops import dispatch, extension

from .cases import make_case
from .definitions import assert_near

needs_cpp = pytest.mark.skipif(extension.cpu is None, reason="the C++ extension is not built")


@pytest.fixture
def replace_kernel(monkeypatch):
    def replace(name, function):
        monkeypatch.setattr(extension, "cpu", SimpleNamespace(**vars(extension.cpu) | {name: function}))

    yield replace
    dispatch.switched_off.clear()


@needs_cpp
@pytest.mark.parametrize("name", ["ldam", "prior", "nearest"])
def test_impl_selects_the_back_end(name):
    for impl, fused in (("auto", True), ("cpp", True), ("torch", False)):
        ours, _, inputs = make_case(name, "cpu", impl=impl)
        assert ours(*inputs).grad_fn.name().startswith("_Fused") == fused


@needs_cpp
def test_sound_kernels_pass_the_check_without_touching_the_random_state():
    state = torch.get_rng_state()
    with torch.inference_mode():
        assert ops.verify_kernels("cpu") == []
    assert torch.equal(torch.get_rng_state(), state)


@needs_cpp
def test_a_wrong_kernel_is_switched_off(replace_kernel):
    sound = extension.cpu.ldam_backward
    replace_kernel("ldam_backward", lambda batch, upstream, stride, *rest: sound(batch, upstream, 0, *rest))
    (message,) = ops.verify_kernels("cpu")
    assert "weighted_ldam_loss differs from the reference" in message
    assert list(ops.backends("cpu").values()) == ["torch", "cpp", "cpp", "cpp"]


@needs_cpp
def test_a_kernel_that_fails_to_launch_is_switched_off(replace_kernel):
    def fail(*_):
        raise RuntimeError("no kernel image\nand more")

    replace_kernel("order_loss", fail)
    (message,) = ops.verify_kernels("cpu")
    assert "no kernel image" in message and "\n" not in message
    ours, definition, inputs = make_case("pairwise", "cpu")
    assert_near(ours(*inputs), definition(*inputs))


def test_other_devices_take_the_references():
    assert set(ops.backends("meta").values()) == {"torch"}


def test_a_back_end_that_cannot_run_is_an_error():
    ours, _, inputs = make_case("ldam", "cpu", impl="cuda")
    with pytest.raises(RuntimeError, match="NVIDIA GPU"):
        ours(*inputs)


def ldam(**changes):
    arguments = {"logits": zeros(4, 7), "target": zeros(4).long(), "margins": zeros(7)}
    return lambda: ops.weighted_ldam_loss(**arguments | changes)


BAD_CALLS = [
    (ldam(logits=zeros(4)), "[N, C] with C >= 1, got [4]"),
    (ldam(target=zeros(5).long()), "[4] to match logits of shape [4, 7], got [5]"),
    (ldam(margins=zeros(6)), "[7] to match logits of shape [4, 7], got [6]"),
    (ldam(weight=zeros(7)), "[4] to match logits of shape [4, 7], got [7]"),
    (ldam(weight=zeros(4, 2)), "[4, 1] to match logits of shape [4, 7], got [4, 2]"),
    (ldam(margins=zeros(7, device="meta")), "margins is on meta but logits is on cpu"),
    (ldam(target=zeros(4)), "target must hold integers"),
    (ldam(logits=zeros(4, 7).long()), "got torch.int64"),
    (ldam(scale=0), "scale must be positive"),
    (ldam(label_smoothing=2), "label_smoothing must lie in"),
    (ldam(reduction="avg"), "got 'avg'"),
    (ldam(impl="triton"), "impl must be one of"),
    (lambda: ops.ldam_margins([3, -1]), "0 or more, got -1"),
    (lambda: ops.ldam_margins([]), "got [0]"),
    (lambda: ops.pairwise_order_loss(zeros(4, 1), zeros(4)), "[N], got [4, 1]"),
    (lambda: ops.pairwise_order_loss(zeros(4), zeros(5)), "of shape [4], got [5]"),
    (lambda: ops.pairwise_order_loss(zeros(4), zeros(4), zeros(3).long()), "of shape [4], got [3]"),
    (lambda: ops.pairwise_order_loss(zeros(4), zeros(4), pairs="within"), "needs a group"),
    (lambda: ops.pairwise_order_loss(zeros(4), zeros(4), pairs="some"), "got 'some'"),
    (lambda: ops.prior_order_loss(zeros(4, 3), zeros(4, 3), zeros(4).long()), "[3, N], got [4, 3]"),
    (lambda: ops.prior_order_loss(zeros(3, 4), zeros(3, 5), zeros(4).long()), "[3, 4], got [3, 5]"),
    (lambda: ops.prior_order_loss(zeros(3, 4), zeros(3, 4), zeros(5).long()), "[3, 4], got [5]"),
    (
        lambda: ops.prior_order_loss(zeros(3, 4), zeros(3, 4), zeros(4).long(), coefficients=[1]),
        "3 numbers, got 1",
    ),
    (lambda: ops.nearest_category_distance(zeros(4)), "[C, D], got [4]"),
    (lambda: ops.nearest_category_distance(zeros(4, 2), zeros(2, 2).long()), "[R], got [2, 2]"),
    (lambda: ops.nearest_category_distance(zeros(4, 2), zeros(4).bool()), "rows must hold integers"),
]


@pytest.mark.parametrize(("call", "message"), BAD_CALLS, ids=[message for _, message in BAD_CALLS])
def test_bad_arguments_are_value_errors(call, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        call()
