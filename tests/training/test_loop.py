import copy

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from pgmwn_fast.data.demo import demo_catalogue
from pgmwn_fast.data.tokens import tokenize
from pgmwn_fast.errors import UserError
from pgmwn_fast.methods.simcse import SimCSEJob
from pgmwn_fast.training import hardware
from pgmwn_fast.training.averaging import mixed_state
from pgmwn_fast.training.job import StepOptions
from pgmwn_fast.training.loop import Loop
from tests.second_order import flat, relative_error
from tests.tiny import TOKENIZER, tiny_job


def train(job, *counts):
    with Loop(job, sum(counts), show_progress=False) as loop:
        return [loop.run(count) for count in counts], loop


def weights_of(job):
    return flat(job.state.modules[0].parameters())


def with_static_shapes(job):
    """Packs as for graphs of plain torch."""
    job.packer, job.has_static_shapes = job.packer.binned(), True
    return job


class Trace(TorchDispatchMode):
    """Every operator call, with its tensors' shapes and all its other arguments."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        def describe(value):
            return (value.shape, value.dtype) if isinstance(value, torch.Tensor) else value

        if func.namespace != "profiler":
            self.calls.append((func, tree_map(describe, (args, kwargs))))
        return func(*args, **(kwargs or {}))


def job_with_graph_shapes(kind):
    if kind == "simcse":
        texts = tokenize(TOKENIZER, demo_catalogue(96).titles, 64)
        job = SimCSEJob(tiny_job().reweighter.model, texts, StepOptions(batch_size=8))
    else:
        job = tiny_job(kind, rows=96, dropout=0.1)
    return with_static_shapes(job)


@pytest.mark.parametrize("kind", ["default", "paper", "simcse"])
def test_a_step_is_one_fixed_list_of_operators_and_reads_nothing_back(kind, monkeypatch):
    """What a graph replays is right only if no shape, no scalar argument and no branch depends on the step."""
    job, traces = job_with_graph_shapes(kind), {}
    for step in range(14):  # two epochs, with a learning rate that changes
        inputs = job.prepare(step, 14)
        addresses = [tensor.data_ptr() for tensor in job.state.tensors()]
        with Trace() as trace, monkeypatch.context() as patch:
            for name in ("tolist", "numpy", "cpu"):  # these reach the host with no operator
                patch.setattr(torch.Tensor, name, lambda *_: pytest.fail("read back"), raising=False)
            job.step(inputs)
        if step > 0:  # the first makes the optimizers' state
            assert trace.calls == traces.setdefault(
                tuple(value.shape for value in inputs.tensors), trace.calls
            )
            assert addresses == [tensor.data_ptr() for tensor in job.state.tensors()]
    assert len(traces) <= 4
    for calls in traces.values():
        assert len(calls) > 100
        for func, (args, _) in calls:
            assert torch.Tag.data_dependent_output not in func.tags, func
            assert func is not torch.ops.aten.lift_fresh.default, "a tensor was made from host values"
            if torch.Tag.dynamic_output_shape in func.tags:  # indexing is dynamic only by a mask
                assert func is torch.ops.aten.index.Tensor and all(
                    dtype != torch.bool for _, dtype in args[1]
                )


def test_graph_sizes_are_few_and_shared_by_both_batches_of_a_step():
    job = with_static_shapes(tiny_job(rows=400, batch_size=32, meta_every=1))
    shapes = {tuple(value.shape for value in job.prepare(step, 100).tensors) for step in range(100)}
    assert len(shapes) <= 3
    assert all(training == meta for _, training, meta in shapes)


@pytest.mark.parametrize("recipe", ["default", "paper"])
def test_filler_tokens_change_nothing(recipe):
    tight, filled = (tiny_job(recipe, dtype=torch.float64, dropout=0.0) for _ in range(2))
    before = weights_of(with_static_shapes(filled))
    train(tight, 5), train(filled, 5)
    assert relative_error(weights_of(filled) - before, weights_of(tight) - before) < 1e-8


def test_a_run_depends_only_on_the_seed_and_the_step():
    whole, broken = tiny_job(dropout=0.1), tiny_job(dropout=0.1)
    train(whole, 8)
    with Loop(broken, 8, show_progress=False) as loop:
        loop.run(2)
        torch.rand(5)
        loop.run(6)
    assert torch.equal(weights_of(whole), weights_of(broken))


def test_an_epoch_visits_every_row_and_no_batch_repeats_one():
    job = tiny_job(rows=50)
    batches = [job.batch_rows(step) for step in range(job.steps_per_epoch)]
    assert all(len(set(batch)) == 16 for batch in batches)
    assert set(np.concatenate(batches)) == set(range(50))


@pytest.mark.parametrize("precision", [None, torch.bfloat16, torch.float16])
def test_training_converges_over_float32_weights(precision, each_device):
    job = tiny_job(device=each_device, precision=precision, rows=128, encoder_rate=3e-3, head_rate=3e-3)
    losses, loop = train(job, 8, 48, 8)
    assert losses[-1] < 0.6 * losses[0]
    assert {parameter.dtype for parameter in job.reweighter.model.parameters()} == {torch.float32}
    assert loop.runner.use_graphs == (each_device.type == "cuda")


def test_a_loss_that_is_not_finite_stops_the_run(each_device):
    job = tiny_job(device=each_device)
    job.reweighter.model.encoder.norm.weight.data[0] = torch.nan
    with pytest.raises(UserError, match="not finite"):
        train(job, 40)


@pytest.mark.parametrize(
    ("flags", "expected"), [({"avx2": True}, None), ({"avx512_bf16": True}, torch.bfloat16)]
)
def test_amp_takes_bfloat16_only_where_the_processor_has_it(flags, expected, monkeypatch):
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: True)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: flags)
    assert hardware.mixed_precision(torch.device("cpu")) == expected


@pytest.mark.parametrize(
    ("saved", "resumed"), [(torch.bfloat16, torch.float16), (torch.float16, torch.bfloat16)]
)
def test_a_checkpoint_resumes_in_another_precision_and_on_another_device(saved, resumed, each_device):
    first, second = tiny_job(precision=saved), tiny_job(precision=resumed, device=each_device)
    train(first, 2)
    state = copy.deepcopy(first.state.state_dict())
    for group in state["optimizers"][0]["param_groups"]:
        group["capturable"] = each_device.type == "cpu"  # as the other kind of device has it
    second.state.load_state_dict(state)
    assert {group["capturable"] for group in second.state.optimizers[0].param_groups} == {
        each_device.type == "cuda"
    }
    with Loop(second, 12, show_progress=False) as loop:
        assert np.isfinite(loop.run(10))
    assert second.state.step == 12 and loop.runner.use_graphs == (each_device.type == "cuda")


def test_epochs_from_a_checkpoint_are_averaged_with_those_on_the_device():
    states = [{"weight": torch.ones(3, device=device)} for device in ("meta", "cpu")]
    assert mixed_state(states, (1, 1))["weight"].is_meta


@pytest.mark.parametrize(
    ("name", "cause"),
    [("mps", "must be cpu, cuda or cuda:N"), ("cuda:-1", "must be"), ("cuda:2", "last GPU here is cuda:1")],
)
def test_a_device_that_cannot_be_used_is_refused(name, cause, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert hardware.choose_device("cuda:1") == torch.device("cuda", 1)
    with pytest.raises(UserError, match=cause):
        hardware.choose_device(name)


@pytest.mark.parametrize("options", [{"recipe": "paper"}, {"task": "relevance"}])
def test_a_causal_encoder_is_refused_where_the_pooled_tokens_cannot_see_the_product(options):
    with pytest.raises(UserError, match="reads from left to right"):
        tiny_job(family="gpt2", **options)
    tiny_job(family="albert", **options), tiny_job(family="gpt2")
