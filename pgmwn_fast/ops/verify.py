"""Checks each kernel against its reference on the machine at hand."""

from collections.abc import Callable

import torch
from torch import Tensor

from pgmwn_fast.ops._encoder.attention import TitleAttention
from pgmwn_fast.ops._encoder.dropout import draw_noise
from pgmwn_fast.ops._encoder.layers import add_norm, gelu, linear
from pgmwn_fast.ops._encoder.products import few_rows_product, in_panels, product, row_dots, sample_sums
from pgmwn_fast.ops.dispatch import KERNELS, LAYERS, LDAM, NEAREST, ORDER, backends, obstacle, switched_off
from pgmwn_fast.ops.ldam import weighted_ldam_loss
from pgmwn_fast.ops.nearest import nearest_category_distance
from pgmwn_fast.ops.order import prior_order_loss

_TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 2e-2}

# No multiple of a vector or tile width, and more than one tile.
_ROWS, _COLUMNS = 77, 141


def _encoder_layer(states: Tensor, owner: Tensor, weight: Tensor, bias: Tensor, fused: bool) -> Tensor:
    """A chain of every layer kernel."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        attention = TitleAttention(torch.arange(_ROWS, device="cpu")[None] % 19, states.dtype, 0.1, fused)
        branch = gelu(attention(linear(states, weight, bias, fused), heads=3), fused)
        noise = draw_noise(branch.shape, 0.1, states.device)
    outputs = add_norm(branch, states, noise, 1 + bias[:_COLUMNS], bias[-_COLUMNS:], 1e-5, fused)[0]
    sums = sample_sums(states.detach(), owner, _ROWS, fused)
    dots = row_dots(states.detach(), states.detach().flip(0), 0, fused)
    left, right, added = states.detach().float(), weight.detach()[:_COLUMNS], bias.detach()[:_COLUMNS]
    few = few_rows_product(left, in_panels(right), added) if fused else product(left, right, added)
    return outputs + (sums + dots[:, None]) / 10 + few


def _results(op: str, impl: str, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, ...]:
    """The op's value and derivatives on fixed inputs."""
    generator = torch.Generator().manual_seed(0)

    def uniform(*shape: int) -> Tensor:
        return (2 * torch.rand(shape, generator=generator, device="cpu") - 1).to(device, dtype)

    matrix, scores, weight = uniform(_ROWS, _COLUMNS), uniform(3, _ROWS), uniform(_ROWS)
    target = torch.randint(_ROWS // 2, (_ROWS,), generator=generator, device="cpu").to(device)
    weights, bias = (uniform(*shape).float() / 10 for shape in ((3 * _COLUMNS, _COLUMNS), (3 * _COLUMNS,)))
    calls: dict[str, tuple[Callable[[], Tensor], tuple[Tensor, ...]]] = {
        LDAM: (
            lambda: weighted_ldam_loss(
                matrix, target, uniform(_COLUMNS), weight, reduction="none", impl=impl
            ),
            (matrix, weight),
        ),
        ORDER: (lambda: prior_order_loss(scores, uniform(3, _ROWS), target, impl=impl), (scores,)),
        NEAREST: (lambda: nearest_category_distance(matrix, target, impl=impl)[0], (matrix,)),
        LAYERS: (
            lambda: _encoder_layer(matrix, target, weights, bias, impl != "torch"),
            (matrix, weights, bias),
        ),
    }
    call, inputs = calls[op]
    for tensor in inputs:
        tensor.requires_grad_()
    value = call()
    upstream = uniform(*value.shape).to(value.dtype)
    # Only LDAM has a kernel for its second derivative.
    first = torch.autograd.grad(value, inputs, upstream, create_graph=op == LDAM)
    second = torch.autograd.grad(first[0], inputs, uniform(*matrix.shape)) if op == LDAM else ()
    return tuple(result.detach() for result in (value, *first, *second))


def _fault(op: str, kernel: str, device: torch.device) -> str | None:
    for dtype, tolerance in _TOLERANCES.items():
        expected = _results(op, "torch", dtype, device)
        try:
            actual = _results(op, kernel, dtype, device)
        except Exception as error:  # Compilers and drivers raise all kinds.
            first_line = str(error).strip().partition("\n")[0]
            return f"failed to run ({type(error).__name__}: {first_line})"
        for ours, theirs in zip(actual, expected, strict=True):
            difference = float((ours - theirs).abs().max() / theirs.abs().max())
            if not difference <= tolerance:
                return f"differs from the reference by a relative {difference:.1e} in {dtype}"
    return None


def verify_kernels(device: torch.device | str) -> list[str]:
    """Runs each kernel for `device` against its reference, and switches off any that is wrong.

    From then on `impl="auto"` takes the reference for it, for the rest of the process. Returns a line for
    each such kernel and for each back end that is missing; an empty list means that all is well.
    """
    device = torch.device(device)
    reasons = {obstacle(kernel, device) for kernel in KERNELS.get(device.type, {}).values()}
    messages = [f"{reason}: using plain torch instead" for reason in sorted(filter(None, reasons))]
    with torch.inference_mode(False), torch.enable_grad():
        for op, kernel in backends(device).items():
            if kernel != "torch" and (fault := _fault(op, kernel, device)):
                switched_off.add((op, device.type))
                messages.append(f"the {kernel} kernel of {op} {fault}: using plain torch instead")
    return messages
