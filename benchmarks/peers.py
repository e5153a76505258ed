"""The training steps that ours are timed against."""

import higher
import torch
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
