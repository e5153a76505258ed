"""The training steps that ours are timed against."""

from types import SimpleNamespace

import higher
import torch
from torch import nn
from torch.func import functional_call
from torch.nn.attention import SDPBackend, sdpa_kernel


def higher_step(model, optimizer, loss_fn, weight_net, weight_optimizer, batch, meta_batch):
    """Meta-Weight-Net in `higher`'s usual form: an inner SGD step, the meta-gradient, then the real step."""
    inner = torch.optim.SGD(model.parameters(), lr=optimizer.param_groups[0]["lr"])
    with higher.innerloop_ctx(model, inner) as (virtual, inner):
        with sdpa_kernel(SDPBackend.MATH):  # only the pass that is differentiated twice loses fused attention
            losses = loss_fn(virtual, batch)
        inner.step((weight_net(losses.detach()[:, None]).squeeze(1) * losses).mean())
        weight_optimizer.zero_grad()
        loss_fn(virtual, meta_batch).mean().backward(inputs=list(weight_net.parameters()))
    weight_optimizer.step()

    losses = loss_fn(model, batch)
    with torch.no_grad():
        weights = weight_net(losses[:, None]).squeeze(1)
    plain_step(optimizer, weights * losses)


def plain_step(optimizer, losses):
    optimizer.zero_grad()
    losses.mean().backward()
    optimizer.step()


def awp_step(model, optimizer, loss_fn, batch, gamma=5e-5, epsilon=1e-2):
    """Adversarial weight perturbation: a pass, a second one at perturbed weights, and the update."""
    optimizer.zero_grad()
    loss_fn(model, batch).mean().backward()
    originals = {weights: weights.data for weights in model.parameters()}
    for weights, original in originals.items():
        bound = epsilon * original.abs()
        move = weights.grad.mul_(gamma * original.norm() / (weights.grad.norm() + 1e-12))
        weights.data, weights.grad = move.clamp_(-bound, bound).add_(original), None
    loss_fn(model, batch).mean().backward()
    for weights, original in originals.items():
        weights.data = original
    optimizer.step()


def finite_difference_step(model, optimizer, loss_fn, weight_net, weight_optimizer, batch, meta_batch):
    """The approximate step of DARTS, as Betty takes it: the real step, a meta pass, then two forward passes."""
    losses, parameters = loss_fn(model, batch), list(model.parameters())
    weights = weight_net(losses.detach()[:, None]).squeeze(1)
    plain_step(optimizer, weights.detach() * losses)

    direction = torch.autograd.grad(loss_fn(model, meta_batch).mean(), parameters)
    with torch.no_grad():
        radius = 0.01 / float(torch.nn.utils.get_total_norm(direction, foreach=True))
        torch._foreach_add_(parameters, direction, alpha=radius)
        above = loss_fn(model, batch)
        torch._foreach_add_(parameters, direction, alpha=-2 * radius)
        below = loss_fn(model, batch)
        torch._foreach_add_(parameters, direction, alpha=radius)
    plain_step(weight_optimizer, weights * (below - above) / (2 * radius))


def second_order_step(model, optimizer, loss_fn, weight_net, weight_optimizer, batch, meta_batch):
    """Eq. 19-21 by `create_graph=True`. The real step reuses the first forward pass."""
    parameters, rate = dict(model.named_parameters()), optimizer.param_groups[0]["lr"]
    with sdpa_kernel(SDPBackend.MATH):
        losses = loss_fn(model, batch)
    weighted = weight_net(losses.detach()[:, None]).squeeze(1) * losses
    gradients = torch.autograd.grad(weighted.mean(), list(parameters.values()), create_graph=True)
    virtual = {name: parameters[name] - rate * step for name, step in zip(parameters, gradients, strict=True)}
    weight_optimizer.zero_grad()
    meta_losses = loss_fn(lambda *args, **kwargs: functional_call(model, virtual, args, kwargs), meta_batch)
    meta_losses.mean().backward(inputs=list(weight_net.parameters()), retain_graph=True)
    weight_optimizer.step()
    plain_step(optimizer, weight_net(losses.detach()[:, None]).squeeze(1).detach() * losses)


class LiveCategories(nn.Module):
    """Eq. 16-17 on a stock encoder, which reads the padded category names in every pass."""

    def __init__(self, encoder, name_ids, name_mask):
        super().__init__()
        width, encoder.pooler = encoder.config.hidden_size, None
        self.encoder, self._names = encoder, (name_ids, name_mask)
        self.layers = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU())

    def forward(self, ids, attention_mask):
        items, names = (
            self.layers(self.encoder(ids, attention_mask=mask).last_hidden_state[:, 0])
            for ids, mask in ((ids, attention_mask), self._names)
        )
        return SimpleNamespace(logits=items @ names.T)
