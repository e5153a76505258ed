"""Random models whose layers, masks and mixing change from step to step, each step beside float64 autograd."""

from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from pgmwn_fast import Reweighter
from pgmwn_fast.meta.tape import ownership, silent_rows
from tests.meta.stock_models import CLASSES, WIDTH, Bert, Custom, dense, tokens
from tests.meta.test_reweighter import Twins, cross_entropy, general_parameters, seeded  # noqa: F401
from tests.second_order import flat, relative_error

LENGTH = 4  # as long as one of the batches, so that shapes cannot tell the axes apart


class Swish(torch.autograd.Function):
    """Has no second derivative, and needs none while the samples stay apart."""

    @staticmethod
    def forward(ctx, slope, x):
        ctx.slope, ctx.x = slope, x.detach()
        return x * (slope * x).sigmoid()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, gradient):
        gate = (ctx.slope * ctx.x).sigmoid()
        return None, gradient * gate * (1 + ctx.slope * ctx.x * (1 - gate))


def ragged(m, h):
    mask = torch.rand(h.shape[:2]) < 0.5
    return h.index_put((mask,), m.b(h[mask]).tanh())


def shuffled(m, h):
    order = torch.randperm(len(h))
    return m.b(h[order]).tanh()[order.argsort()]


def one_pair_mixed(m, h):
    h = h.clone()
    h[0] += 0.5 * h[-1].tanh()
    return h


def attention(m, h):
    heads = m.a(h).unflatten(-1, (2, -1)).transpose(1, 2)
    return F.scaled_dot_product_attention(heads, heads, heads, is_causal=True).transpose(1, 2).flatten(2)


# Each takes and returns [N, LENGTH, WIDTH].
APART = {
    "linear": lambda m, h: m.a(h).tanh(),
    "sequence first": lambda m, h: m.b(h.transpose(0, 1)).transpose(1, 0),
    "flattened": lambda m, h: torch.addmm(m.b.bias, h.flatten(0, 1), m.a.weight).view(h.shape),
    "permuted": lambda m, h: m.convolution(h.permute(0, 2, 1)).permute(0, -1, 1),
    "norm": lambda m, h: m.norm(h),
    "padding": lambda m, h: m.a(h) * (torch.rand(*h.shape[:2], 1) < 0.6),
    "dropout": lambda m, h: F.dropout(h, 0.2),
    "softmax": lambda m, h: h.softmax(1) + h.sum(-2, keepdim=True),
    "halves": lambda m, h: torch.cat(h.chunk(2, dim=-1)[::-1], dim=2),
    "products": lambda m, h: (h @ h.mT).tanh() @ h,
    "first token": lambda m, h: h + m.b(h[:, 0])[:, None],
    "rolled tokens": lambda m, h: torch.stack(h.roll(1, 1).unbind(1), 1),
    "attention": attention,
}
MIXING = {
    "ragged": ragged,
    "shuffled": shuffled,
    "one pair mixed": one_pair_mixed,
    "mixup": lambda m, h: h.lerp(h.flip(0), float(torch.rand(()) < 0.5) * 0.3),
    "batch norm": lambda m, h: m.batch_norm(h.mT).mT,
    "softmax over samples": lambda m, h: h.softmax(0),
    "sum over samples": lambda m, h: h + h.sum(0).tanh(),
    "first sample": lambda m, h: h * h[:1].sigmoid(),
    "axes swapped by a reshape": lambda m, h: h.transpose(0, 1).reshape(h.shape),
    "axes swapped": lambda m, h: h.transpose(0, 1) if len(h) == LENGTH else h,
    "attention over samples": lambda m, h: attention(m, h.transpose(0, 1)).transpose(0, 1),
    "products over samples": lambda m, h: h @ (h.flatten(0, 1).T @ h.flatten(0, 1)).tanh(),
    "norm over samples": lambda m, h: F.layer_norm(h, h.shape),
    "weight used outside": lambda m, h: h @ m.a.weight,
}
BLOCKS = APART | MIXING


def changing_twins():
    def function(m, x):
        hidden = m.first(x)
        for name in m.blocks:
            hidden = BLOCKS[name](m, hidden)
        return hidden.tanh().mean(1)

    layers = {"convolution": nn.Conv1d(WIDTH, WIDTH, 3, padding=1), "batch_norm": nn.BatchNorm1d(WIDTH)}
    return Twins(Custom(function, first=dense(), a=dense(), b=dense(), norm=nn.LayerNorm(WIDTH), **layers))


def check_blocks(twins, blocks, size):
    twins.models[1].load_state_dict(twins.models[0].state_dict())
    for model, optimizer in zip(twins.models, twins.optimizers, strict=True):
        model.blocks = blocks
        optimizer.state.clear()
        optimizer.zero_grad()
    twins.check_step(lambda n: torch.randn(n, LENGTH, WIDTH), size, tolerance=1e-8)


@settings(max_examples=40)
@given(
    st.lists(
        st.tuples(st.lists(st.sampled_from(list(BLOCKS)), max_size=4), st.integers(2, 8)),
        min_size=2,
        max_size=4,
    )
)
def test_every_step_of_a_changing_model_is_exact(steps):
    torch.manual_seed(0)
    twins = changing_twins()
    with patch.object(silent_rows, "_FEWEST_MULTIPLICATIONS", 0):
        for blocks, size in steps:
            check_blocks(twins, blocks, size)


@pytest.mark.parametrize("has_table", [True, False], ids=["by table", "by experiment"])
def test_the_tape_serves_exactly_the_blocks_that_keep_samples_apart(
    has_table, general_parameters, monkeypatch
):
    if not has_table:
        monkeypatch.setattr(ownership, "input_axes", lambda *_: None)
    twins = changing_twins()
    for name in BLOCKS:
        went_general = False
        for size in (6, LENGTH):
            check_blocks(twins, [name], size)
            went_general |= bool(general_parameters)
        # Mixup may be off, and after a swap each row still reaches one loss alone.
        assert name in ("mixup", "axes swapped") or went_general == (name in MIXING), name


def test_a_custom_function_needs_no_second_derivative_on_the_tape():
    twins = Twins(Custom(lambda m, x: (h := m.a(x)) * (2 * h).sigmoid(), a=dense()))
    twins.models[0].function = lambda m, x: Swish.apply(2.0, m.a(x))
    twins.check_step(lambda n: torch.randn(n, WIDTH))


@pytest.mark.parametrize("mixes", [False, True])
def test_checkpointed_attention(mixes):
    def function(m, x, run=lambda block, *arguments, **_: block(*arguments)):
        hidden = run(attention, m, m.b(x), use_reentrant=False).mean(1)
        return hidden - hidden.mean(0) if mixes else hidden

    twins = Twins(Custom(function, a=dense(), b=dense()))
    twins.models[0].function = lambda m, x: function(m, x, checkpoint)
    for _ in range(2):
        twins.check_step(lambda n: torch.randn(n, LENGTH, WIDTH))


class Gpt2(nn.Module):
    def __init__(self):
        super().__init__()
        sizes = {"vocab_size": 11, "n_embd": WIDTH, "n_layer": 1, "n_head": 2, "initializer_range": 0.3}
        self.gpt = transformers.GPT2LMHeadModel(
            transformers.GPT2Config(bos_token_id=0, eos_token_id=0, **sizes)
        )

    def forward(self, x):
        return (self.gpt(x).logits[..., :CLASSES] * (x > 4)[..., None]).mean(1)


@pytest.mark.parametrize("build", [Bert, Gpt2])
def test_rows_with_no_gradient_are_skipped(build, general_parameters, monkeypatch):
    monkeypatch.setattr(silent_rows, "_FEWEST_MULTIPLICATIONS", 0)
    twins = Twins(build())
    with patch.object(silent_rows, "live_rows", wraps=silent_rows.live_rows) as in_backward:
        for _ in range(2):
            twins.check_step(tokens)
    assert in_backward.called and not general_parameters


def test_an_input_changed_in_place_under_autocast():
    def function(m, x):
        hidden = m.b(x).float()
        hidden += 5 * m.a(hidden)
        return hidden

    def loss_fn(model, batch):
        with torch.autocast("cpu", torch.bfloat16):
            return cross_entropy(model, batch).float()

    twins = Twins(Custom(function, a=dense(), b=dense()), loss_fn, dtype=torch.float32)
    twins.check_step(lambda n: torch.randn(n, WIDTH), 16, tolerance=0.1)


@pytest.mark.parametrize("blocks", [["linear", "attention"], ["linear", "batch norm", "dropout", "linear"]])
def test_scores_are_exact_and_change_nothing(blocks):
    model = changing_twins().models[1]
    model.blocks, parameters = blocks, list(model.parameters())
    reweighter = Reweighter(model, torch.optim.SGD(parameters, lr=0.1), cross_entropy)
    batch, meta_batch = (
        (torch.randn(n, LENGTH, WIDTH).double(), torch.randint(CLASSES, (n,))) for n in (6, 5)
    )
    reweighter.step(batch, meta_batch)

    def state():
        gradients = [p.grad for p in parameters if p.grad is not None]
        tensors = (
            *parameters,
            *gradients,
            *model.buffers(),
            *reweighter.weight_net.buffers(),
            torch.get_rng_state(),
        )
        return flat(tensor.double() for tensor in tensors)

    def gradient(loss):
        return flat(torch.autograd.grad(loss, parameters, retain_graph=True, materialize_grads=True))

    before, found = state(), reweighter.scores(batch, meta_batch)
    assert torch.equal(state(), before)
    losses, direction = cross_entropy(model, batch), gradient(cross_entropy(model, meta_batch).mean())
    assert relative_error(found, torch.stack([gradient(loss) @ direction for loss in losses])) < 1e-9


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("padding", [None, 0])
def test_scores_through_bags_of_words(mode, padding):
    def function(m, x):
        offsets = torch.tensor([0, 0, 3, 7, 12])  # an empty bag, and the last offset
        weights = m.a(x.double().expand(WIDTH, -1).T)[:, 0].sin() if mode == "sum" else None
        return m.bag(x, offsets, weights).tanh()

    bag = nn.EmbeddingBag(5, WIDTH, mode=mode, padding_idx=padding, include_last_offset=True)
    model, batch = (
        Custom(function, bag=bag, a=dense()).double(),
        (torch.arange(12) % 5, torch.arange(CLASSES)),
    )
    parameters, losses = list(model.parameters()), cross_entropy(model, batch)
    gradients = torch.stack(
        [
            flat(torch.autograd.grad(loss, parameters, retain_graph=True, materialize_grads=True))
            for loss in losses
        ]
    )
    found = Reweighter(model, torch.optim.SGD(parameters), cross_entropy).scores(batch, batch)
    assert relative_error(found, gradients @ gradients.mean(0)) < 1e-9
