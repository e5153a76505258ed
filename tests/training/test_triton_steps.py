"""Whole training steps on the Triton kernels and the stacked tape, against the same steps on plain torch."""

import copy

import pytest
import torch

from pgmwn_fast.data.packing import Packer
from pgmwn_fast.meta.tape import stacked
from pgmwn_fast.ops import dispatch
from tests.second_order import flat, relative_error
from tests.tiny import tiny_job
from tests.training.test_loop import train, weights_of


def trained(device, steps, use_kernels, monkeypatch, **options):
    """Returns the change in the model and in the weight net, the last gradient, and the rows' history."""
    with monkeypatch.context() as patch:
        if not use_kernels:
            private = dispatch.LAYERS, dispatch.WEIGHTING, dispatch.OPTIMIZER
            patch.setattr(dispatch, "switched_off", {(op, device.type) for op in private})
        job = tiny_job(device=device, rows=8, batch_size=4, meta_every=2, **options)
        job.packer = Packer(32, "varlen")  # for equal dropout
        job.state.scaler._init_scale = (
            256.0  # at the usual start, a first step in float16 can overflow and be skipped
        )
        net = list(job.reweighter.weight_net.parameters())
        before, net_before = weights_of(job), flat(net)
        train(job, steps)
    gradient = flat(group["params"][0].grad for group in job.reweighter.optimizer.param_groups)
    gradient /= gradient.norm()  # float16 has a loss scale
    return weights_of(job) - before, flat(net) - net_before, gradient, job.objective.history.margin_sums


@pytest.mark.parametrize(
    "options",
    [{}, {"task": "relevance", "family": "distilbert", "dropout": 0.1, "awp": 0.01}],
    ids=["default", "pairs with dropout and AWP"],
)
def test_meta_and_plain_steps_match_the_reference_into_the_second_epoch(options, triton_device, monkeypatch):
    stacks, stack = [], stacked.StackedLayers.__init__
    monkeypatch.setattr(
        stacked.StackedLayers, "__init__", lambda *arguments: stacks.append(stack(*arguments))
    )
    ours, expected = (
        trained(triton_device, 3, use_kernels, monkeypatch, dtype=torch.float64, **options)
        for use_kernels in (True, False)
    )
    assert len(stacks) >= 5  # one for the plain step, and two for each meta step
    for found, wanted in zip(ours, expected, strict=True):
        assert relative_error(found, wanted) < 1e-8


def test_steps_in_16_bits_are_as_near_float32_as_those_of_plain_torch(triton_device, half_dtype, monkeypatch):
    exact = trained(triton_device, 2, False, monkeypatch)[2]
    errors = [
        relative_error(trained(triton_device, 2, use_kernels, monkeypatch, precision=half_dtype)[2], exact)
        for use_kernels in (True, False)
    ]
    assert errors[0] < 2 * errors[1] < 0.2


def test_weights_that_are_loaded_between_steps_reach_the_low_precision_copy(triton_device, half_dtype):
    job = tiny_job(device=triton_device, precision=half_dtype, rows=8, batch_size=4, meta_every=0)
    start = copy.deepcopy(job.state.module_states())
    (first_loss,), _ = train(job, 1)
    for parameter in job.reweighter.model.encoder.layers.parameters():
        parameter.data.zero_()
    train(job, 1)
    job.state.load_modules(start)
    job.state.step = 0
    assert train(job, 1)[0] == [pytest.approx(first_loss, rel=1e-5)]
