"""The private ops that have only a Triton kernel, against their references in float64, on odd shapes."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pgmwn_fast import ops
from pgmwn_fast.ops import dispatch, extension
from pgmwn_fast.ops._encoder import layers
from pgmwn_fast.ops._encoder.adamw import CopyingAdamW
from pgmwn_fast.ops._encoder.embeddings import embedding_sum, unit_rows
from pgmwn_fast.ops._encoder.sums import mean_pool, mix_terms
from pgmwn_fast.ops._weighting.history import History, judge_rows, record_visits, soft_label_loss
from pgmwn_fast.ops._weighting.weight_net import Average, item_logits, running_mean, standardize

from .test_layers import assert_same, dtypes, inputs

wide_dtypes = st.sampled_from([torch.float64, torch.float32])


@pytest.fixture(autouse=True)
def on_device(triton_device):
    with triton_device:
        yield


def assert_fused_is_reference(dtype, op, tensors):
    assert_same(
        dtype, lambda *leaves: op(*leaves, fused=True), lambda *leaves: op(*leaves, fused=False), tensors
    )


def assert_all_close(found, expected, dtype):
    tolerance = 1e-11 if dtype == torch.float64 else 1e-4
    torch.testing.assert_close(list(found), list(expected), rtol=tolerance, atol=tolerance)


@given(
    wide_dtypes, st.integers(1, 20), st.integers(1, 200), st.lists(st.integers(1, 9), min_size=1, max_size=4)
)
def test_embedding_sum(dtype, rows, width, sizes):
    tables = inputs(dtype, *((size, width) for size in sizes))
    indices = [torch.randint(size, (rows,)) for size in sizes]
    assert_fused_is_reference(
        dtype, lambda *tables, fused: embedding_sum(tables, indices, tables[0].dtype, fused), tables
    )


def test_an_index_outside_its_table_reads_nothing_and_gives_nan():
    found = embedding_sum([torch.ones(3, 5)], [torch.tensor([2, 3, -1])], torch.float32, fused=True)
    assert found.isnan().all(1).tolist() == [False, True, True]


@given(dtypes, st.integers(1, 5), st.integers(0, 40), st.sampled_from([1, 33, 600]))
def test_mean_pool(dtype, samples, more_rows, width):
    states = inputs(dtype, (samples + more_rows, width))
    owner = torch.cat([torch.arange(samples), torch.randint(samples + 1, (more_rows,))])
    assert_fused_is_reference(dtype, lambda states, fused: mean_pool(states, owner, samples, fused), states)


@given(wide_dtypes, st.integers(1, 9), st.integers(2, 300))
def test_unit_rows(dtype, rows, width):
    assert_fused_is_reference(dtype, unit_rows, inputs(dtype, (rows, width)))


def test_a_second_derivative_comes_from_the_reference():
    (matrix,) = inputs(torch.float64, (2, 3))
    assert torch.autograd.gradgradcheck(lambda matrix: unit_rows(matrix, fused=True), matrix.requires_grad_())


@given(wide_dtypes, st.integers(1, 9), st.sampled_from([1, 77, 2100]), st.integers(1, 3))
def test_mix_terms(dtype, rows, width, count):
    coefficients, *terms = inputs(dtype, (4, count), *[(rows, width)] * count)
    owner = torch.randint(5, (rows,))
    assert_all_close(*([mix_terms(terms, owner, coefficients, fused)] for fused in (True, False)), dtype)


@given(dtypes, st.integers(1, 9), st.integers(3, 70))
def test_a_linear_layer_adds_the_gradient_of_the_residual_around_it(dtype, rows, width):
    def block(states, weight, bias, fused):
        copies = [parameter.detach().to(states.dtype) for parameter in (weight, bias)]
        outputs, residual = layers.linear(states, weight, bias, fused, copies)
        return layers.add_norm(outputs, residual, None, bias, bias, 0.1, fused)[0]

    affine = inputs(torch.promote_types(dtype, torch.float32), (width, width), width)
    assert_fused_is_reference(dtype, block, [*inputs(dtype, (rows, width)), *affine])


@given(wide_dtypes, st.integers(1, 20), st.sampled_from([2, 3, 37, 300]))
def test_three_visits_leave_the_same_judgements_and_history(dtype, samples, categories):
    results = []
    for fused in (True, False):
        torch.manual_seed(0)
        size, kept, found = samples + 2, min(4, categories), []
        shapes = size, size, (size, kept), (size, kept), (categories, 2)
        history = History(*(torch.zeros(shape, dtype=dtype) for shape in shapes))
        history = history._replace(categories=history.categories.long())
        counts = 1 + 9 * torch.rand(categories, dtype=dtype)
        for _ in range(3):
            rows, target = torch.randperm(size)[:samples], torch.randint(categories, (samples,))
            judged = judge_rows(
                history, rows, target, torch.rand(samples, categories, dtype=dtype), 7.3, counts, fused
            )
            found += [*judged, record_visits(history, rows, target, judged.margins, judged[1:3], fused)]
        results.append([*found, *history])
    assert_all_close(*results, dtype)


def test_scores_that_are_nan_still_give_categories_in_range():
    history = History(
        torch.zeros(1), torch.zeros(1), torch.zeros(1, 4), torch.zeros(1, 4).long(), torch.zeros(5, 2)
    )
    first = torch.zeros(1).long()
    judged = judge_rows(history, first, first, torch.full((1, 5), torch.nan), 1.0, torch.ones(5), fused=True)
    assert (
        judged.margins.isnan().all() and 0 <= judged.top_categories.min() <= judged.top_categories.max() < 5
    )


@given(wide_dtypes, st.integers(1, 5), st.integers(1, 3), st.sampled_from([2, 37, 300]))
def test_soft_label_loss(dtype, samples, copies, categories):
    scores, labels, counts = inputs(dtype, (copies * samples, categories), (samples, categories), categories)

    def loss(scores, fused):
        return soft_label_loss(scores, 3.3, labels.softmax(1).to(scores), counts.exp().to(scores), fused)

    assert_fused_is_reference(dtype, loss, [scores])


@given(wide_dtypes, st.integers(2, 70))
def test_running_statistics_skip_what_is_not_finite_and_rest_in_evaluation(dtype, samples):
    results = []
    for fused in (True, False):
        moments, mean = ([torch.zeros(shape, dtype=dtype) for _ in range(2)] for shape in ((2, 3, 1), ()))
        batches, found = inputs(dtype, *[(3, samples)] * 4), []
        batches[1][0, 0] = torch.inf
        for keys, update in zip(batches, (True, True, True, False), strict=True):
            found.append(running_mean(Average(*mean, 0.02, update), keys, fused))
            found.append(standardize(Average(*moments, 0.02, update), keys, fused))
        results.append([*found, *moments, *mean])
    assert_all_close(*results, dtype)


@given(wide_dtypes, st.integers(1, 40), st.sampled_from([1, 33, 130]), st.sampled_from([16, 32]))
def test_item_logits(dtype, samples, width, hidden):
    shapes = (
        (hidden, width + 1),
        (hidden, width + 1),
        (hidden, 2 * width + 1),
        (hidden, 3 * hidden),
        (1, hidden),
    )
    parameters = [
        0.2 * tensor for tensor in inputs(dtype, *(shape[:rank] for shape in shapes for rank in (2, 1)))
    ]
    features = torch.randn(samples, width), torch.randn(samples, width), torch.randn(3, samples)

    def logits(*parameters, fused):
        return item_logits(*(feature.to(parameters[0]) for feature in features), parameters, fused)

    assert_fused_is_reference(dtype, logits, parameters)


@given(wide_dtypes, st.sampled_from([1, 65, 5000]))
def test_adamw_steps_as_torch_does_and_writes_the_copy(dtype, size):
    weights, *gradients = inputs(dtype, *[size] * 4)
    ours, theirs = (torch.nn.Parameter(weights.clone()) for _ in range(2))
    copy = torch.empty(size, dtype=torch.float16)
    optimizers = (
        CopyingAdamW([{"params": [ours], "lr": torch.tensor(0.25)}], 0.01, {ours: copy}),
        torch.optim.AdamW([theirs], lr=0.25, weight_decay=0.01),
    )
    for gradient in gradients:
        ours.grad = theirs.grad = gradient
        for optimizer in optimizers:
            optimizer.step()
    assert_all_close([ours], [theirs], dtype)
    assert torch.equal(copy, ours.detach().half())


@pytest.mark.parametrize(
    ("op", "module", "launcher"),
    [
        (dispatch.LAYERS, "embeddings", "unit_rows"),
        (dispatch.WEIGHTING, "history", "record_visits"),
        (dispatch.OPTIMIZER, "adamw", "adamw"),
    ],
)
def test_the_first_use_check_switches_off_just_the_op_that_is_broken(
    op, module, launcher, triton_device, monkeypatch
):
    monkeypatch.setattr(extension.triton_kernels(module), launcher, lambda *_, **__: None)
    try:
        (message,) = ops.verify_kernels(triton_device, (torch.float32,))
        assert op in message
        assert [name for name, backend in ops.backends(triton_device).items() if backend == "torch"] == [op]
    finally:
        dispatch.switched_off.clear()
