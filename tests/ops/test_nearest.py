import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pgmwn_fast.ops.nearest import cpu as nearest_cpu

from . import definitions
from .conftest import INTERPRETING
from .definitions import assert_matches, assert_near, value_and_gradients


def check(backend, embeddings, rows=None):
    assert torch.equal(
        backend.nearest(embeddings, rows)[1], definitions.nearest(embeddings.double(), rows)[1]
    )
    assert_matches(
        lambda embeddings: backend.nearest(embeddings, rows)[0],
        lambda embeddings: definitions.nearest(embeddings, rows)[0],
        embeddings,
        floor=0.1,
    )


@pytest.mark.parametrize("shape", [(2, 3), (37, 70), (5, 1100)], ids=str)
def test_matches_the_full_matrix(backend, dtype, shape):
    if INTERPRETING and dtype == torch.bfloat16:
        pytest.skip("the interpreter's tl.dot is wrong for bfloat16")
    check(backend, (torch.randn(shape) * (0.2 + torch.rand(shape[0], 1))).to(dtype))


@pytest.mark.skipif(INTERPRETING, reason="too slow in the interpreter")
@pytest.mark.parametrize("queries", [None, 1100])
def test_several_blocks(backend, dtype, queries):
    check(backend, torch.randn(2200, 24).to(dtype), queries and torch.randint(2200, (queries,)))


@settings(max_examples=6 if INTERPRETING else 25)
@given(
    categories=st.integers(2, 70),
    width=st.integers(2, 40),
    queries=st.integers(0, 40),
    seed=st.integers(0, 99),
)
def test_any_shape_and_repeated_rows(backend, monkeypatch, categories, width, queries, seed):
    torch.manual_seed(seed)
    for name, size in (("_BLOCK_WIDTH", 19), ("_MIN_HEIGHT", 7), ("_MAX_HEIGHT", 23)):
        monkeypatch.setattr(nearest_cpu, name, size)
    embeddings = torch.randn(width, 2 * categories, dtype=torch.float64).T[::2]
    check(backend, embeddings)
    check(backend, embeddings, torch.randint(categories, (2 * queries,))[::2])


@pytest.mark.parametrize("width", [5, 389])
def test_mutual_neighbours_get_equal_bits(backend, width):
    embeddings = torch.randn(50, width)
    distance, index = backend.nearest(embeddings)
    mutual = index[index] == torch.arange(50)
    assert mutual.any() and torch.equal(distance[mutual], distance[index[mutual]])
    rows = torch.randint(50, (20,), dtype=torch.int32)
    assert torch.equal(backend.nearest(embeddings, rows)[0], distance[rows])


def test_the_lowest_index_wins_a_tie(backend):
    distance, index = backend.nearest(torch.eye(3).repeat(50, 1))
    assert index.tolist() == [3, 4, 5] + [0, 1, 2] * 49
    assert (distance == -1).all()


def test_neighbours_may_all_be_opposite(backend):
    distance, index = backend.nearest(torch.tensor([[2.0, 0.0], [-1.0, 0.0]]))
    assert (distance.tolist(), index.tolist()) == ([1, 1], [1, 0])


def test_a_zero_vector_is_orthogonal_to_all_and_takes_no_gradient(backend):
    embeddings = torch.tensor([[1.0, 0.0], [0.0, 0.0], [-1.0, 0.5]])
    distance, gradient = value_and_gradients(lambda table: backend.nearest(table)[0], embeddings)
    assert backend.nearest(embeddings)[1].tolist() == [1, 0, 1]
    assert not distance.any() and not gradient.any()


def test_a_nan_row_spoils_only_itself(backend):
    embeddings = torch.randn(40, 8)
    expected_distance, expected_index = definitions.nearest(embeddings[1:].double())
    embeddings[0, 3] = torch.nan
    distance, index = backend.nearest(embeddings)
    assert distance[0].isnan() and index[0] == 1
    assert_near(distance[1:], expected_distance)
    assert torch.equal(index[1:], expected_index + 1)


@pytest.mark.parametrize("categories", [0, 1])
def test_no_other_category(backend, categories):
    embeddings = torch.randn(categories, 4)
    distance, gradient = value_and_gradients(lambda table: backend.nearest(table)[0], embeddings)
    assert distance.tolist() == [1] * categories and not gradient.any()
    assert backend.nearest(embeddings)[1].tolist() == [-1] * categories


@pytest.mark.parametrize("bad", [3, -1])
def test_a_row_out_of_range_is_an_error(backend, bad):
    if backend.device == "cuda":
        pytest.skip("a device assert ends the process's use of CUDA; see test_cuda.py")
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        backend.nearest(torch.randn(3, 4), torch.tensor([0, bad]))
