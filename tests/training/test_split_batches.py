"""Ranks and micro-batches against one process on the whole batch."""

import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pgmwn_fast.errors import UserError
from pgmwn_fast.meta.parts import ForwardBackward, MicroBatch, SplitBatch
from pgmwn_fast.training.loop import Loop
from pgmwn_fast.training.ranks import Ranks
from tests.processes import torchrun
from tests.tiny import tiny_job
from tests.training.split_runs import CASES, assert_same_state, state_after


@pytest.mark.parametrize(
    ("count", "cases"), [(2, list(CASES)), (3, ["two rows"])], ids=["two", "one with no rows"]
)
def test_ranks_end_with_the_weights_of_one_process(count, cases, tmp_path):
    torchrun(count, "tests.training.split_runs", tmp_path, *cases)
    by_rank = [torch.load(tmp_path / f"{rank}.pt") for rank in range(count)]
    for case in cases:
        expected = state_after(case)
        for micro_batch_size in (None, 2):
            first, *others = (found[case, micro_batch_size] for found in by_rank)
            assert_same_state(first, expected)
            assert all(all(map(torch.equal, first[1], other[1])) for other in others)
    first_pass = by_rank[0]["messages"][:8]
    assert first_pass == sorted(first_pass) and first_pass[-1] >= 2, "messages leave while products are made"


@pytest.mark.parametrize("case", CASES)
def test_micro_batches_have_the_same_mathematics(case):
    assert_same_state(state_after(case, micro_batch_size=1 if case == "two rows" else 3), state_after(case))


@given(st.integers(0, 200), st.integers(1, 70))
def test_each_row_goes_to_one_rank(size, count):
    shares = [range(size)[Ranks(index, count).share(size)] for index in range(count)]
    assert [row for share in shares for row in share] == list(range(size))
    assert max(map(len, shares)) - min(map(len, shares)) <= 1


@settings(max_examples=5)
@given(st.integers(1, 5))
def test_a_repeated_pass_has_the_same_dropout_and_no_two_graphs_are_alive(stride):
    weight, inputs, graphs = torch.ones(3, requires_grad=True), torch.randn(6, 3), []

    def forward(rows):
        assert all(graph() is None for graph in graphs)
        graphs.append(weakref.ref(outputs := torch.nn.functional.dropout(rows * weight)))
        return outputs, None

    places = [slice(start, start + stride) for start in range(0, 6, stride)]
    passes = ForwardBackward(
        SplitBatch([MicroBatch(inputs[place], place) for place in places], 6), weight.device, forward
    )
    outputs, _ = passes.run()
    passes.backward(torch.ones(6, 3), out := {weight: torch.empty(3)})
    torch.testing.assert_close(out[weight], outputs.sum(0))


def test_running_out_of_memory_names_the_option():
    job = tiny_job()
    job.step = lambda _: torch.empty(2**60, dtype=torch.uint8)
    with pytest.raises(UserError, match="out of memory with 16 rows at once: give --micro-batch-size 4"):
        Loop(job, 1, show_progress=False).run(1)
