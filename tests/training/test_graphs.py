"""Graph replay on a GPU, and on the CPU with a stand-in that replays a recorded list of operators."""

from contextlib import contextmanager, nullcontext
from unittest.mock import Mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from pgmwn_fast.training.graphs import StepRunner
from pgmwn_fast.training.job import StepInputs
from tests.second_order import relative_error
from tests.tiny import tiny_job
from tests.training.test_loop import train, weights_of, with_static_shapes


class RecordedGraph(TorchDispatchMode):
    """Like a CUDA graph, it fixes every address and Python value, and its capture changes no state."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func.namespace != "profiler" and not func.is_view and torch.Tag.inplace_view not in func.tags:
            self.calls.append(
                (func, *tree_map_only(torch.Tensor, torch.detach, (args, kwargs or {}, result)))
            )
        return result

    @torch.no_grad()
    def replay(self):
        for func, args, kwargs, recorded in self.calls:
            for slot, value in zip(tree_leaves(recorded), tree_leaves(func(*args, **kwargs)), strict=True):
                if isinstance(slot, torch.Tensor) and slot is not value:
                    slot.data.copy_(value)


@pytest.fixture
def with_graphs(each_device, monkeypatch):
    """Makes a job on `each_device` use graphs."""

    def switch_on(job):
        if each_device.type == "cuda":
            return job

        @contextmanager
        def capture(graph, *_, **__):
            before = job.state.snapshot()
            with graph, monkeypatch.context() as patch:
                patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
                yield
            job.state.restore(before)

        stand_ins = {
            "CUDAGraph": RecordedGraph,
            "graph": capture,
            "stream": nullcontext,
            "is_available": lambda: False,
            "is_current_stream_capturing": lambda: False,
            "get_rng_state": torch.get_rng_state,
            "set_rng_state": torch.set_rng_state,
        }
        for name in ("Stream", "current_stream", "graph_pool_handle", *stand_ins):
            monkeypatch.setattr(torch.cuda, name, stand_ins.get(name, Mock()))
        monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
        job.use_graphs = True
        return with_static_shapes(job)

    return switch_on


@pytest.mark.parametrize(
    ("recipe", "switches"),
    [("default", ""), ("paper", ""), ("default", ":awp:multi-dropout:label-smoothing:swa")],
)
def test_replay_equals_eager_over_50_steps_with_dropout_and_a_changing_rate(
    recipe, switches, each_device, with_graphs
):
    options = {
        "method": "pgmwn-ldam" + switches,
        "device": each_device,
        "dtype": torch.float64,
        "dropout": 0.1,
        "rows": 200,
        "encoder_rate": 1e-3,
    }
    replayed, eager = with_graphs(tiny_job(recipe, **options)), tiny_job(recipe, **options)
    eager.use_graphs, eager.has_static_shapes, eager.packer = False, True, replayed.packer
    before = weights_of(eager)
    _, loop = train(replayed, 50)
    train(eager, 50)
    assert loop.runner.use_graphs and any(loop.runner._graphs.values())
    assert relative_error(weights_of(replayed) - before, weights_of(eager) - before) < 1e-6


@pytest.mark.parametrize("fault", ["differs from the eager step", "cannot be captured"])
def test_a_faulty_graph_is_reported_and_the_run_goes_on_eagerly(fault, each_device, with_graphs, caplog):
    job = with_graphs(tiny_job(device=each_device))
    counter = job.objective.history.margin_sums

    def step(inputs):
        is_capturing = torch.cuda.is_current_stream_capturing()
        counter.add_(-1.0 if is_capturing else 1.0)
        if is_capturing and fault == "cannot be captured":
            raise RuntimeError(fault)
        return counter[0]

    runner = StepRunner(step, job.state, each_device, use_graphs=True)
    for _ in range(4):
        runner(StepInputs([torch.zeros(1)]))
    assert fault in caplog.text and not runner.use_graphs
    assert float(counter[0]) == 4


def test_a_graph_that_captured_nothing_is_noticed(each_device, with_graphs, monkeypatch, caplog):
    job = with_graphs(tiny_job(device=each_device, rows=200))
    monkeypatch.setattr(
        torch.cuda, "graph", lambda *_, **__: nullcontext()
    )  # the step runs, and is not recorded
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Mock)
    _, loop = train(job, 10)
    assert "differs from the eager step" in caplog.text and not loop.runner.use_graphs


@pytest.mark.parametrize("precision", [torch.float16, torch.bfloat16])
def test_a_capture_that_fails_half_way_leaves_the_run_as_without_graphs(
    precision, each_device, with_graphs, caplog
):
    options = {"device": each_device, "precision": precision, "rows": 200, "dropout": 0.1}
    job, eager = with_graphs(tiny_job(**options)), tiny_job(**options)
    eager.use_graphs, eager.has_static_shapes, eager.packer = False, True, job.packer
    before = weights_of(eager)

    def fail_in_capture(*_):  # by now the weight net has taken its step, and the model has not
        if torch.cuda.is_current_stream_capturing():
            job.objective.margins.sum().item()  # on a GPU, this invalidates the capture
            raise torch.OutOfMemoryError("out of memory")

    job.reweighter.optimizer.register_step_pre_hook(fail_in_capture)
    _, loop = train(job, 10)
    train(eager, 10)
    assert "A CUDA graph of the step failed" in caplog.text and not loop.runner.use_graphs
    assert relative_error(weights_of(job) - before, weights_of(eager) - before) < 0.05
