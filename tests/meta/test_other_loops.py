"""`Reweighter` with other people's optimizers and loops, and its default weight net."""

import copy
import gc
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from pgmwn_fast import Reweighter
from pgmwn_fast.meta import LossWeightNet, NoiseWeightNet
from tests.meta.stock_models import CLASSES, WIDTH, dense
from tests.meta.test_reweighter import cross_entropy, seeded  # noqa: F401
from tests.second_order import flat


def draw():
    return torch.randn(16, WIDTH), torch.randint(CLASSES, (16,))


def start(loss_fn=cross_entropy, fused=False, **options):
    torch.manual_seed(0)
    model = nn.Sequential(dense(), nn.Tanh(), nn.Linear(WIDTH, CLASSES))
    return Reweighter(model, torch.optim.SGD(model.parameters(), lr=0.5, fused=fused), loss_fn, **options)


def weights_of(reweighter):
    return flat(reweighter.model.parameters())


@pytest.mark.parametrize("is_added_later", [False, True])
def test_a_parameter_outside_the_model_is_trained(is_added_later):
    whole, batches = start(), [draw(), draw()]
    body, _, head = model = copy.deepcopy(whole.model)
    optimizer = torch.optim.SGD((body if is_added_later else model).parameters(), lr=0.5)
    partial = Reweighter(body, optimizer, lambda _, batch: cross_entropy(model, batch))
    if is_added_later:
        optimizer.add_param_group({"params": head.parameters()})
    torch.testing.assert_close(partial.step(*batches).meta_loss, whole.step(*batches).meta_loss)
    torch.testing.assert_close(flat(model.parameters()), weights_of(whole))


def test_accumulated_micro_batches_make_the_step_of_their_whole():
    accelerator = pytest.importorskip("accelerate").Accelerator(gradient_accumulation_steps=3, cpu=True)
    whole, model = start(), start().model
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.5))
    reweighter = Reweighter(model, optimizer, cross_entropy)
    for _ in range(2):
        batches = [draw() for _ in range(3)]
        for batch in batches:
            with accelerator.accumulate(model):
                reweighter.step(batch, batch)
        whole.step(tuple(map(torch.cat, zip(*batches, strict=True))))
        torch.testing.assert_close(weights_of(reweighter), weights_of(whole))


def test_a_second_step_on_the_same_gradient_changes_nothing_and_a_new_gradient_counts():
    reweighter = start()
    reweighter.step(draw(), draw())
    stepped = weights_of(reweighter)
    nn.utils.clip_grad_norm_(reweighter.model.parameters(), 0.1)
    reweighter.optimizer.step()
    assert torch.equal(weights_of(reweighter), stepped)

    reweighter.step(draw())
    stepped = weights_of(reweighter)
    reweighter.optimizer.zero_grad(set_to_none=False)
    cross_entropy(reweighter.model, draw()).mean().backward()
    reweighter.optimizer.step()
    assert (weights_of(reweighter) != stepped).all()


def test_the_optimizer_does_not_keep_a_reweighter_alive():
    reweighter = start()
    reweighter.step(draw())
    optimizer, link = reweighter.optimizer, weakref.ref(reweighter._link)
    del reweighter
    gc.collect()
    assert link() is None and not optimizer._optimizer_step_pre_hooks


def test_a_clipping_hook_sees_unscaled_gradients():
    def clipped(**options):
        reweighter = start(**options)
        parameters = list(reweighter.model.parameters())
        reweighter.optimizer.register_step_pre_hook(lambda *_: nn.utils.clip_grad_value_(parameters, 0.02))
        reweighter.step(draw(), draw())
        return weights_of(reweighter)

    torch.testing.assert_close(clipped(fused=True, scaler=torch.amp.GradScaler("cpu")), clipped())


def test_an_outer_autocast_that_is_switched_off_leaves_no_stale_weights():
    def loss_fn(model, batch):
        with torch.autocast("cpu", torch.bfloat16):
            return cross_entropy(model, batch).float()

    def meta_losses():
        reweighter = start(loss_fn)
        return [float(reweighter.step(draw(), draw()).meta_loss) for _ in range(2)]

    expected = meta_losses()
    with torch.autocast("cpu"), torch.autocast("cpu", enabled=False):
        assert meta_losses() == expected


def test_one_repeated_row_is_trained_on_and_no_random_number_is_drawn():
    reweighter, batch = start(), (torch.randn(1, WIDTH).repeat(8, 1), torch.ones(8, dtype=torch.long))
    state, first = torch.get_rng_state(), reweighter.step(batch, batch)
    assert (reweighter.step(batch, batch).losses < first.losses).all()
    assert torch.equal(torch.get_rng_state(), state)


def test_a_state_with_the_earlier_default_net_opens():
    earlier, later, batch = start(weight_net=LossWeightNet()), start(), draw()
    earlier.step(batch, batch)
    later.model.load_state_dict(earlier.model.state_dict())
    later.load_state_dict(copy.deepcopy(earlier.state_dict()))
    assert torch.equal(later.step(batch, batch).weights, earlier.step(batch, batch).weights)


@given(st.lists(st.floats(-1e6, 1e6), min_size=1, max_size=40), st.floats(-1e6, 1e6))
def test_default_weights_stay_bounded_and_fall_with_the_loss(values, meta_loss):
    net, losses = NoiseWeightNet(), torch.tensor(sorted(values))[:, None]
    for _ in range(10):
        net.observe(losses, torch.tensor(meta_loss))
    weights = net(losses).detach()[:, 0]
    assert weights.mean() == pytest.approx(1) and weights.max() < 5.001 and (weights.diff() <= 0).all()


def test_default_weights_are_equal_until_training_is_harder_than_the_meta_batch():
    net, losses = NoiseWeightNet(), torch.linspace(0, 4, 9)[:, None]
    for meta_loss, is_equal in ((2.0, True), (0.5, False), (9.0, False)):
        for _ in range(30):
            net.observe(losses, torch.tensor(meta_loss))
        assert bool((net(losses) == 1).all()) == is_equal
