import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from pgmwn_fast.data.demo import demo_catalogue
from pgmwn_fast.data.packing import MAX_LINE_COUNTS
from pgmwn_fast.data.tokens import tokenize
from pgmwn_fast.errors import UserError
from pgmwn_fast.methods.simcse import SimCSEJob
from pgmwn_fast.training import hardware
from pgmwn_fast.training.job import StepOptions
from pgmwn_fast.training.loop import Loop
from tests.second_order import flat, relative_error
from tests.tiny import TOKENIZER, tiny_job


def train(job, *counts):
    with Loop(job, sum(counts), show_progress=False) as loop:
        return [loop.run(count) for count in counts], loop


def weights_of(job):
    return flat(job.state.modules[0].parameters())


def in_lines(job, line_counts):
    """Packs as on a GPU."""
    job.packer, job.line_counts = job.packer.in_lines(), line_counts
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
    return in_lines(job, [16])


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
            assert trace.calls == traces.setdefault(len(inputs), trace.calls)
            assert addresses == [tensor.data_ptr() for tensor in job.state.tensors()]
    for calls in traces.values():
        assert len(calls) > 100
        for func, (args, _) in calls:
            assert torch.Tag.data_dependent_output not in func.tags, func
            assert func is not torch.ops.aten.lift_fresh.default, "a tensor was made from host values"
            if torch.Tag.dynamic_output_shape in func.tags:  # indexing is dynamic only by a mask
                assert func is torch.ops.aten.index.Tensor and all(
                    dtype != torch.bool for _, dtype in args[1]
                )


def test_graph_sizes_are_few_and_fit_every_batch():
    job = tiny_job(rows=400, batch_size=32, meta_every=1)
    in_lines(job, job.packer.in_lines().line_counts(tokenize(TOKENIZER, demo_catalogue(400).titles, 64), 32))
    shapes = {tuple(value.shape for value in job.prepare(step, 12)) for step in range(12)}
    assert len(job.line_counts) <= MAX_LINE_COUNTS
    assert all(shape[1] == shape[2] and shape[1][1] in job.line_counts for shape in shapes)


@pytest.mark.parametrize("recipe", ["default", "paper"])
def test_filler_lines_change_nothing(recipe):
    tight, filled = (tiny_job(recipe, dtype=torch.float64, dropout=0.0) for _ in range(2))
    before = weights_of(in_lines(filled, [16]))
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
