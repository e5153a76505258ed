import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from pgmwn_fast import Reweighter
from pgmwn_fast.meta import LossWeightNet, PriorWeightNet, describe_items
from pgmwn_fast.meta.tape import recorders, sample_gradients
from pgmwn_fast.meta.tape.rules import LinearRule
from tests.meta.stock_models import CLASSES, STOCK_MODELS, WIDTH, Custom, dense, vectors
from tests.second_order import flat, relative_error, second_order_step

RATE = 0.1


def cross_entropy(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1], reduction="none")


class Twins:
    """One model trained by `Reweighter`, and its copy trained by second-order autograd."""

    def __init__(
        self, model, loss_fn=cross_entropy, weight_net=None, device="cpu", dtype=torch.float64, **options
    ):
        self.device, self.dtype, self.loss_fn = device, dtype, loss_fn
        self.models = [model.to(device, dtype), copy.deepcopy(model)]
        self.nets = [(weight_net or LossWeightNet(8, normalize=False)).to(device, dtype)]
        self.nets.append(copy.deepcopy(self.nets[0]))
        self.optimizers = [self._optimizer(model) for model in self.models]
        self.net_optimizers = [torch.optim.SGD(net.parameters(), lr=1.0) for net in self.nets]
        self.reweighter = Reweighter(
            self.models[0], self.optimizers[0], loss_fn, self.nets[0], self.net_optimizers[0], **options
        )

    @staticmethod
    def _rate_of(name):
        return RATE / 2 if name.endswith("bias") else RATE

    def _optimizer(self, model):
        groups = [{"params": [p], "lr": self._rate_of(name)} for name, p in model.named_parameters()]
        return torch.optim.SGD(groups, momentum=0.9, weight_decay=0.01)

    def _batch(self, inputs, size):
        x = inputs(size).to(self.device)
        return x.to(self.dtype) if x.is_floating_point() else x, torch.randint(CLASSES, (size,)).to(
            self.device
        )

    def check_step(self, inputs, size=6, tolerance=1e-9):
        batch, meta_batch = self._batch(inputs, size), self._batch(inputs, 5)
        seed, before = int(torch.randint(1 << 30, ())), flat(self.models[0].parameters())
        torch.manual_seed(seed)
        self.reweighter.step(batch, meta_batch)
        torch.manual_seed(seed)
        second_order_step(
            self.models[1],
            self.optimizers[1],
            self.loss_fn,
            self.nets[1],
            self.net_optimizers[1],
            batch,
            meta_batch,
            rate_of=self._rate_of,
        )
        assert relative_error(*(flat(p.grad for p in net.parameters()) for net in self.nets)) < tolerance
        assert relative_error(*(flat(model.parameters()) - before for model in self.models)) < tolerance
        for ours, theirs in zip(*(model.buffers() for model in self.models), strict=True):
            torch.testing.assert_close(ours, theirs)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def general_parameters(monkeypatch):
    """The parameters that took the general path in the latest step."""
    latest, find_routes = [], recorders.find_routes

    def spy(*arguments):
        routes = find_routes(*arguments)
        latest[:] = routes.general
        return routes

    monkeypatch.setattr(recorders, "find_routes", spy)
    return latest


@pytest.mark.parametrize("name", STOCK_MODELS)
def test_equals_second_order_autograd(name, each_device, general_parameters):
    build, inputs, is_fully_taped = STOCK_MODELS[name]
    twins = Twins(build(), device=each_device)
    for size in (6, 6, 6, 6, 3, 6):
        twins.check_step(inputs, size)
    assert (not general_parameters) == is_fully_taped


@pytest.mark.parametrize("name", STOCK_MODELS)
def test_meta_gradient_left_in_factors(name, monkeypatch):
    monkeypatch.setattr(sample_gradients, "_WORTH_FACTORING", 0)
    monkeypatch.setattr(LinearRule, "saving_by_factors", lambda _: 1)
    build, inputs, _ = STOCK_MODELS[name]
    Twins(build()).check_step(inputs)


@pytest.mark.parametrize("name", ["mlp", "group norm", "bert"])
def test_general_path_on_request(name, general_parameters):
    build, inputs, _ = STOCK_MODELS[name]
    twins = Twins(build(), tape=False)
    twins.check_step(inputs)
    assert len(general_parameters) == len(list(twins.models[0].parameters()))


@given(
    st.sampled_from(sorted(set(STOCK_MODELS) - {"bert"})),
    st.lists(st.integers(1, 13), min_size=1, max_size=3),
)
def test_any_run_of_batch_sizes(name, sizes):
    torch.manual_seed(0)
    build, inputs, _ = STOCK_MODELS[name]
    twins = Twins(build())
    for size in sizes:
        twins.check_step(inputs, size)


def test_interaction_switched_on_between_steps_with_the_same_layers():
    def function(m, x):
        hidden = F.scaled_dot_product_attention(*[m.a(x).view(len(x), 1, 2, -1)] * 3).flatten(1)
        return (hidden - hidden.mean(0) if m.centre else hidden).tanh()

    twins = Twins(Custom(function, a=dense(), centre=False))
    for centre in (False, False, False, True, False, True):
        for model in twins.models:
            model.centre = centre
        twins.check_step(vectors)


def test_checkpointed_layers_are_recomputed_at_the_virtual_weights():
    twins = Twins(Custom(lambda m, x: m.a(m.b(x).tanh()), a=dense(), b=dense()))
    twins.models[0].function = lambda m, x: checkpoint(m.a, m.b(x).tanh(), use_reentrant=False)
    for _ in range(2):
        twins.check_step(vectors)


def test_layer_unfrozen_between_steps():
    twins = Twins(Custom(lambda m, x: m.a(x).tanh(), a=dense()))
    for trained in (False, False, True, True):
        for model in twins.models:
            model.a.requires_grad_(trained)
        twins.check_step(vectors)


def test_head_that_starts_at_zero_does_not_hide_an_interaction():
    model = STOCK_MODELS["centred by hand"][0]()
    nn.init.zeros_(model.head.weight)
    twins = Twins(model)
    for _ in range(3):
        twins.check_step(vectors)


def test_interaction_behind_a_gate_is_exact_from_the_step_that_it_opens():
    twins = Twins(Custom(lambda m, x: ((h := m.a(x)) - m.gate * h.mean(0)).tanh(), a=dense(), gate=0.0))
    for gate in (0.0, 0.0, 0.0, 1e-4, 0.0, 1.0):
        for model in twins.models:
            model.gate = gate
        twins.check_step(vectors)


def test_gradient_hook_that_the_tape_cannot_see_takes_the_general_path():
    twins = Twins(Custom(lambda m, x: m.a(x).tanh(), a=dense()))
    twins.models[0].a.weight.register_hook(lambda gradient: gradient * 3)
    batch = vectors(6).double(), torch.randint(CLASSES, (6,))
    result = twins.reweighter.step(batch, batch)
    (result.weights * cross_entropy(twins.models[1], batch)).mean().backward()
    torch.testing.assert_close(twins.models[0].a.weight.grad, 3 * twins.models[1].a.weight.grad)


def test_backward_that_is_not_differentiable_is_refused():
    class Opaque(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x - x.mean(0)

        @staticmethod
        @torch.autograd.function.once_differentiable
        def backward(ctx, gradient):
            return gradient - gradient.mean(0)

    twins = Twins(Custom(lambda m, x: Opaque.apply(m.a(x)), a=dense()))
    with pytest.raises(ValueError, match="not differentiable"):
        twins.check_step(vectors)


def test_our_weight_net_on_a_stock_model():
    counts = torch.tensor([50, 20, 5, 1])

    def loss_fn(model, batch):
        hidden = model.a(batch[0]).tanh()
        losses = F.cross_entropy(model.head(hidden), batch[1], reduction="none")
        return losses, describe_items(hidden, model.head.weight, batch[1], counts)

    twins = Twins(Custom(None, a=dense()), loss_fn, PriorWeightNet(WIDTH))
    for _ in range(3):
        twins.check_step(vectors, 12)


@pytest.mark.parametrize("name", ["mlp", "group norm", "batch norm", "bert"])
@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16, torch.float16])
def test_lower_precisions_stay_close(name, precision, each_device, general_parameters):
    def loss_fn(model, batch):
        with torch.autocast(each_device.type, precision, enabled=precision != torch.float32):
            return cross_entropy(model, batch).float()

    build, inputs, is_fully_taped = STOCK_MODELS[name]
    model = build().to(each_device).eval() if name == "bert" else build().to(each_device)
    scaler = torch.amp.GradScaler(each_device.type, init_scale=64.0, enabled=precision == torch.float16)
    twins = Twins(model, loss_fn, device=each_device, dtype=torch.float32, scaler=scaler)
    twins.check_step(inputs, 16, tolerance=5e-3 if precision == torch.float32 else 0.15)
    assert (not general_parameters) == is_fully_taped


def test_step_without_a_meta_batch_is_weighted_training():
    twins = Twins(Custom(lambda m, x: m.a(x).tanh(), a=dense(), b=dense()))
    batch = vectors(6).double(), torch.randint(CLASSES, (6,))
    twins.reweighter.step(batch)
    losses = cross_entropy(twins.models[1], batch)
    (twins.nets[1](losses.detach()[:, None]).squeeze(1) * losses).mean().backward()
    twins.optimizers[1].step()
    torch.testing.assert_close(*(flat(model.parameters()) for model in twins.models))
    torch.testing.assert_close(*(flat(net.parameters()) for net in twins.nets))


def test_compiled_model_is_taped(general_parameters):
    twins = Twins(STOCK_MODELS["called twice"][0]())
    twins.models[0].compile(backend="aot_eager")
    twins.check_step(vectors)
    assert not general_parameters


def test_state_dict_carries_a_run_over():
    def start():
        model = nn.Linear(WIDTH, CLASSES)
        return Reweighter(
            model, torch.optim.SGD(model.parameters(), lr=RATE), cross_entropy, meta_strength=1.0
        )

    first, second, batch = start(), start(), (vectors(6), torch.randint(CLASSES, (6,)))
    first.step(batch, batch)
    second.model.load_state_dict(first.model.state_dict())
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    assert torch.equal(first.step(batch, batch).weights, second.step(batch, batch).weights)


def test_weights_are_restored_when_the_meta_pass_fails():
    twins = Twins(STOCK_MODELS["mlp"][0]())
    with pytest.raises(TypeError):
        twins.reweighter.step((vectors(6).double(), torch.randint(CLASSES, (6,))), 5)
    assert torch.equal(*(flat(model.parameters()) for model in twins.models))


@pytest.mark.parametrize(
    ("loss_fn", "weight_net", "message"),
    [
        (lambda m, b: cross_entropy(m, b).mean(), None, "one loss per sample"),
        (lambda m, b: cross_entropy(m, b).detach(), None, "do not depend"),
        (cross_entropy, nn.Linear(1, 3), r"returned \[6, 3\] for losses of \[6, 1\]"),
        (
            lambda m, b: checkpoint(m, b[0].requires_grad_(), use_reentrant=True).sum(1),
            None,
            "use_reentrant=False",
        ),
    ],
)
def test_misuse_is_named(loss_fn, weight_net, message):
    with pytest.raises(ValueError, match=message):
        Twins(Custom(lambda m, x: x), loss_fn, weight_net).check_step(vectors)


def test_foreign_optimizer_and_outer_autocast_are_refused():
    model = nn.Linear(WIDTH, CLASSES)
    with pytest.raises(ValueError, match="holds no parameter"):
        Reweighter(model, torch.optim.SGD(dense().parameters()), cross_entropy)
    with torch.autocast("cpu"), pytest.raises(ValueError, match="autocast"):
        Reweighter(model, torch.optim.SGD(model.parameters()), cross_entropy).step(None)
