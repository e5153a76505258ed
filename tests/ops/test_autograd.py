"""What a meta-learning loop asks of every op, through the automatic choice of back end."""

import pytest
import torch
from torch import func
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.fx.experimental.proxy_tensor import make_fx

from pgmwn_fast import ops

from . import definitions
from .cases import NAMES, make_case
from .definitions import assert_near, value_and_gradients

each_op = pytest.mark.parametrize("name", NAMES)


def assert_all_near(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert_near(ours, theirs, floor=0.1)


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@each_op
def test_first_and_second_derivatives(name, each_device):
    ours, _, inputs = make_case(name, each_device)
    assert gradcheck(ours, inputs, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(ours, inputs, check_fwd_over_rev=True, check_batched_grad=True)


@pytest.mark.parametrize("name", ["ldam", "ldam_rows"])
@pytest.mark.parametrize("wrt", [0, 1])
def test_ldams_gradient_to_one_input_has_two_more_derivatives(name, wrt, each_device):
    ours, _, inputs = make_case(name, each_device, rows=3, columns=4)

    def gradient(*inputs):
        return torch.autograd.grad(ours(*inputs).sum(), inputs[wrt], create_graph=True)[0]

    assert gradcheck(gradient, inputs, check_batched_grad=True)
    assert gradgradcheck(gradient, inputs)
    assert gradgradcheck(ours, [tensor.detach().requires_grad_(i == wrt) for i, tensor in enumerate(inputs)])


def test_a_weight_computed_from_the_logits_is_differentiated_once(each_device):
    ours, definition, (logits, _) = make_case("ldam", each_device)

    def derivatives(loss):
        (first,) = torch.autograd.grad(loss(logits, logits.sum(1).sigmoid()), logits, create_graph=True)
        return first, *torch.autograd.grad(first.square().sum(), logits)

    assert_all_near(derivatives(ours), derivatives(definition))


def test_second_derivatives_stay_finite_beside_masked_classes(each_device):
    ours, _, (logits, weight) = make_case("ldam", each_device)
    masked = logits.detach().index_fill(1, torch.tensor([4], device=each_device), -torch.inf).requires_grad_()
    (first,) = torch.autograd.grad(ours(masked, weight), masked, create_graph=True)
    assert all(
        second.isfinite().all() for second in torch.autograd.grad(first.square().sum(), (masked, weight))
    )


def _directional(function):
    return lambda point: func.jvp(function, (point,), (point.cos(),))[1]


TRANSFORMS = {
    "grad": func.grad,
    "jvp": _directional,
    "jvp of jvp": lambda function: _directional(_directional(function)),
    "grad of jvp": lambda function: func.grad(_directional(function)),
    "hessian": func.hessian,
    "vmap": lambda function: lambda point: func.vmap(function)(torch.stack([point, point.sin()])),
    "vmap of grad": lambda function: TRANSFORMS["vmap"](func.grad(function)),
}


@each_op
@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_torch_func(name, transform, each_device):
    ours, definition, (first, *others) = make_case(name, each_device)
    actual, expected = (
        transform(lambda point, function=function: function(point, *others).square().sum())(first)
        for function in (ours, definition)
    )
    assert expected.any()
    assert_near(actual, expected)


def test_vmap_over_rows_gives_per_sample_gradients(each_device):
    logits, margins = torch.randn(6, 5, device=each_device), torch.rand(5, device=each_device)
    target = torch.randint(5, (6,), device=each_device)
    one_row = func.grad(lambda row, label: ops.weighted_ldam_loss(row[None], label[None], margins))
    whole = func.grad(lambda logits: definitions.ldam(logits, target, margins, reduction="sum"))
    assert_near(func.vmap(one_row)(logits, target), whole(logits))


@each_op
def test_a_graph_built_eagerly_takes_batched_and_dual_upstreams(name, each_device):
    ours, _, inputs = make_case(name, each_device)
    value = ours(*inputs)
    upstreams = torch.randn(2, *value.shape, dtype=value.dtype, device=each_device)

    def pull_back(upstream):
        return torch.autograd.grad(value, inputs[0], upstream, retain_graph=True)[0]

    expected = torch.stack([pull_back(upstream) for upstream in upstreams])
    assert_near(func.vmap(pull_back)(upstreams), expected)
    with forward_ad.dual_level():
        assert_all_near(forward_ad.unpack_dual(pull_back(forward_ad.make_dual(*upstreams))), expected)


@each_op
def test_runs_repeat_to_the_bit_and_leave_their_inputs_alone(name, dtype, each_device):
    ours, _, inputs = make_case(name, each_device, dtype, rows=300, columns=200)
    before = [tensor.clone() for tensor in inputs]
    value = ours(*inputs)
    upstream = torch.randn_like(value)
    first = torch.autograd.grad(value, inputs, upstream, retain_graph=True)
    assert_same_bits(torch.autograd.grad(value, inputs, upstream), first)
    again = ours(*inputs)
    assert_same_bits((again, *torch.autograd.grad(again, inputs, upstream)), (value, *first))
    assert_same_bits(inputs, before)


@pytest.mark.parametrize("name", ["ldam", "prior"])
def test_the_number_of_threads_changes_no_bit(name):
    if "cpp" not in ops.backends("cpu").values():
        pytest.skip("the C++ extension is not built")
    ours, _, inputs = make_case(name, "cpu", torch.float32, rows=500, columns=200)
    expected, threads = value_and_gradients(ours, *inputs), torch.get_num_threads()
    torch.set_num_threads(1 if threads > 1 else 2)
    try:
        assert_same_bits(value_and_gradients(ours, *inputs), expected)
    finally:
        torch.set_num_threads(threads)


@each_op
@pytest.mark.parametrize("impl", ["auto", "torch"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_autocast_changes_no_bit(name, impl, dtype, each_device):
    ours, _, inputs = make_case(name, each_device, dtype, rows=200, columns=40, impl=impl)
    expected = value_and_gradients(ours, *inputs)
    with torch.autocast(each_device.type, torch.bfloat16):
        assert_same_bits(value_and_gradients(ours, *inputs), expected)


@each_op
def test_inference_mode(name, each_device):
    with torch.inference_mode():
        ours, definition, inputs = make_case(name, each_device)
        assert_near(ours(*inputs), definition(*inputs))


@each_op
@pytest.mark.parametrize("impl", ["auto", "torch"])
def test_shapes_are_static_and_nothing_is_read_back(name, impl):
    # A meta tensor has no values, so anything that depends on one raises.
    ours, _, inputs = make_case(name, "meta", impl=impl)
    _, *gradients = value_and_gradients(ours, *inputs)
    assert [gradient.shape for gradient in gradients] == [tensor.shape for tensor in inputs]


@each_op
def test_a_trace_records_the_kernels(name, each_device):
    ours, _, inputs = make_case(name, each_device)
    traced = make_fx(lambda inputs: value_and_gradients(ours, *inputs))(inputs)
    fresh = tuple(torch.randn_like(tensor) for tensor in inputs)
    assert_all_near(traced(fresh), value_and_gradients(ours, *fresh))


def every_op(device, **options):
    """One function that calls them all, so that it compiles once, and its inputs."""
    cases = [
        make_case(name, device, torch.float32, **options) for name in ("ldam_rows", "prior", "nearest_rows")
    ]

    def total(logits, weight, scores, table):
        return cases[0].ours(logits, weight) * cases[1].ours(scores) + cases[2].ours(table)

    return total, [tensor for case in cases for tensor in case.inputs]


def test_inductor_compiles_a_full_graph(each_device):
    total, inputs = every_op(each_device)
    # Column-major inputs: the kernels must still be handed rows.
    inputs = [tensor.t().contiguous().t() for tensor in inputs]
    compiled = torch.compile(total, fullgraph=True)
    assert_all_near(value_and_gradients(compiled, *inputs), value_and_gradients(total, *inputs))


@pytest.mark.parametrize(("impl", "dynamic"), [("auto", True), ("torch", False)])
def test_full_graphs_with_symbolic_shapes_or_the_references(impl, dynamic, each_device):
    torch.compiler.reset()
    total, inputs = every_op(each_device, impl=impl)
    compiled = torch.compile(total, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    assert_all_near(value_and_gradients(compiled, *inputs), value_and_gradients(total, *inputs))


@pytest.mark.parametrize("transform", ["grad", "jvp"])
def test_torch_func_inside_a_compiled_function(transform, each_device):
    torch.compiler.reset()
    ours, _, inputs = make_case("ldam", each_device)
    logits, weight = (tensor.detach() for tensor in inputs)
    function = TRANSFORMS[transform](lambda logits: ours(logits, weight))
    assert_near(torch.compile(function, fullgraph=True, backend="aot_eager")(logits), function(logits))
