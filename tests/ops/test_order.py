import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from . import definitions
from .conftest import INTERPRETING
from .definitions import assert_matches, assert_near, value_and_gradients


def check_pairwise(backend, score, key, group=None, pairs="all", floor=0.0):
    assert_matches(
        lambda score: backend.pairwise(score, key, group, pairs=pairs),
        lambda score: definitions.pairwise(score, key, group, pairs=pairs),
        score,
        floor=floor,
    )


@pytest.mark.parametrize("rows", [2, 32, 141])
def test_priors_match_the_listed_pairs(backend, dtype, rows):
    keys, target = torch.randint(9, (3, rows)).to(dtype), torch.randint(5, (rows,))
    coefficients = (0.1, 1, 0.03)
    assert_matches(
        lambda scores: backend.prior(scores, keys, target, coefficients=coefficients),
        lambda scores: definitions.prior(scores, keys, target, coefficients=coefficients),
        (3 * torch.randn(3, rows)).to(dtype),
        floor=1e-3,
    )


@pytest.mark.skipif(INTERPRETING, reason="too slow in the interpreter")
def test_many_rows(backend):
    check_pairwise(backend, torch.randn(1500) / 100, torch.randn(1500), torch.randint(4, (1500,)), "across")


@given(
    rows=st.lists(
        st.tuples(st.floats(-40, 40), st.integers(0, 4), st.integers(-1, 1)), min_size=1, max_size=40
    ),
    pairs=st.sampled_from(["all", "within", "across"]),
)
def test_any_ties_and_groups(backend, rows, pairs):
    score, key, group = torch.tensor(rows, dtype=torch.float64).T
    check_pairwise(backend, score, key, group.long() * 2**40, pairs, floor=1e-3)


@pytest.mark.parametrize(
    "key",
    [
        torch.tensor([2**60, 2**60 + 1, 2**60 - 1, 0]),
        torch.tensor([1, 1 + 1e-12, 1 - 1e-12, 0], dtype=torch.float64),
        torch.tensor([torch.inf, -torch.inf, torch.inf, 0]),
        torch.tensor([True, False, True, False]),
    ],
    ids=["int64", "float64", "infinite", "bool"],
)
def test_keys_are_compared_exactly(backend, key):
    check_pairwise(backend, torch.randn(4), key)


def test_a_row_with_a_nan_key_is_in_no_pair(backend):
    score, key = torch.randn(20), torch.randn(20)
    expected = definitions.pairwise(score[2:], key[2:])
    key[:2], score[0], score[1] = torch.nan, torch.nan, -torch.inf
    loss, gradient = value_and_gradients(lambda score: backend.pairwise(score, key), score)
    assert_near(loss, expected)
    assert not gradient[:2].any() and gradient.isfinite().all()


@pytest.mark.parametrize(
    ("key", "group", "pairs"),
    [
        ([], [], "all"),
        ([1], [0], "all"),
        ([2, 2, 2], [0, 1, 2], "all"),
        ([1, 2, 3], [0, 1, 2], "within"),
        ([1, 2, 3], [7, 7, 7], "across"),
    ],
)
def test_no_pair_gives_zero(backend, key, group, pairs):
    key, group = torch.tensor(key), torch.tensor(group, dtype=torch.int64)
    results = value_and_gradients(
        lambda x: backend.pairwise(x, key, group, pairs=pairs), torch.randn(len(key))
    )
    assert not any(result.any() for result in results)


def test_huge_gaps_and_tiny_losses(backend):
    key = torch.arange(20.0)
    check_pairwise(backend, 1e4 * torch.randn(20), key)
    check_pairwise(backend, -25 * key, key)


def test_a_nan_score_is_not_hidden(backend):
    assert backend.pairwise(torch.tensor([0.0, torch.nan, 1.0]), torch.arange(3)).isnan()


def test_strided_inputs(backend):
    keys, target = torch.randn(21, 3).T, torch.randint(3, (42,), dtype=torch.int32)[::2]
    assert_matches(
        lambda scores: backend.prior(scores.expand(3, -1), keys, target),
        lambda scores: definitions.prior(scores.expand(3, -1), keys, target),
        torch.randn(42)[::2],
    )
