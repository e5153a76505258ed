"""Eq. 19-21 taken literally, with second-order autograd. It shares no code with `Reweighter`."""

import torch
from torch import nn
from torch.func import functional_call
from torch.nn.attention import SDPBackend, sdpa_kernel


class _Applied(nn.Module):
    def __init__(self, model, function):
        super().__init__()
        self.model, self.function = model, function

    def forward(self, batch):
        return self.function(self.model, batch)


def _unpack(output):
    losses, features = output if isinstance(output, tuple) else (output, output.detach()[:, None])
    return losses.reshape(len(losses), -1), features


def _weigh(weight_net, features):
    output = weight_net(features)
    coefficients, penalty = output[1:] if isinstance(output, tuple) else (output, None)
    return coefficients.reshape(len(coefficients), -1), penalty


def second_order_step(
    model,
    optimizer,
    loss_fn,
    weight_net,
    weight_optimizer,
    batch,
    meta_batch,
    *,
    rate_of,
    meta_loss_fn=None,
    normalize=None,
    use_penalty=True,
):
    """`rate_of(name)` is a parameter's learning rate; `normalize` rescales dL_meta/dweights."""
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    with sdpa_kernel(SDPBackend.MATH), torch.backends.cudnn.flags(enabled=False):
        losses, features = _unpack(loss_fn(model, batch))
    coefficients, penalty = _weigh(weight_net, features)
    loss = (coefficients * losses).sum() / len(losses)
    gradients = torch.autograd.grad(loss, list(trained.values()), create_graph=True, materialize_grads=True)
    virtual = {f"model.{n}": p - rate_of(n) * g for (n, p), g in zip(trained.items(), gradients, strict=True)}
    virtual |= {f"model.{name}": buffer.clone() for name, buffer in model.named_buffers()}

    meta_losses = functional_call(_Applied(model, meta_loss_fn or loss_fn), virtual, (meta_batch,))
    objective = _unpack(meta_losses)[0].mean()
    if normalize is not None:
        (pull,) = torch.autograd.grad(objective, coefficients, retain_graph=True)
        objective = (normalize(pull) * coefficients).sum()
    if penalty is not None and use_penalty:
        objective = objective + penalty
    weight_optimizer.zero_grad(set_to_none=False)
    objective.backward(inputs=list(weight_net.parameters()), retain_graph=True)
    weight_optimizer.step()

    with torch.no_grad():
        coefficients, _ = _weigh(weight_net, features)
    optimizer.zero_grad(set_to_none=False)
    ((coefficients * losses).sum() / len(losses)).backward(inputs=list(trained.values()))
    optimizer.step()


def flat(tensors):
    return torch.cat([tensor.detach().flatten().double() for tensor in tensors])


def relative_error(found, expected):
    assert expected.norm() > 0
    return float((found - expected).norm() / expected.norm())
