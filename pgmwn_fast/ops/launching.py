"""What the fused ops share to call a kernel from autograd, from `torch.compile` and on the right device."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from pgmwn_fast.ops import dispatch
from pgmwn_fast.ops.dispatch import kernels_can_read


def traceable[**Arguments, Outputs](
    name: str, allocate: Callable[..., Any]
) -> Callable[[Callable[Arguments, Outputs]], Callable[Arguments, Outputs]]:
    """Decorates a function that launches kernels on the device of its first argument.

    Compilers and dispatch modes cannot see through raw pointers, so they meet the custom op `pgmwn::<name>`,
    whose shapes `allocate` gives. Eager calls go straight to the function, which saves the op's overhead.
    """

    def decorate(launch: Callable[..., Any]) -> Callable[..., Any]:
        def on_its_device(first: Tensor, *others: Any) -> Any:
            if first.is_cuda and first.get_device() != torch._C._cuda_getDevice():
                with torch.cuda.device(first.device):
                    return launch(first, *others)
            return launch(first, *others)

        schema = torch.library.infer_schema(launch, mutates_args=())
        torch.library.define(f"pgmwn::{name}", schema, tags=(torch.Tag.needs_exact_strides,))
        torch.library.impl(f"pgmwn::{name}", ("cpu", "cuda"), on_its_device)
        torch.library.register_fake(f"pgmwn::{name}", allocate)
        op = getattr(torch.ops.pgmwn, name).default

        def call(*arguments: Any) -> Any:
            if dispatch.is_traced():
                return op(*arguments)
            return on_its_device(*arguments)

        return call

    return decorate


def backward_needs_reference(upstream: Tensor) -> bool:
    """Returns True under `create_graph=True`, and for batched or dual upstream gradients."""
    return not torch.compiler.is_compiling() and (torch.is_grad_enabled() or not kernels_can_read(upstream))


def reference_gradients(
    function: Callable[..., Any], inputs: Sequence[Tensor | None], *upstreams: Tensor | None
) -> list[Tensor | None]:
    """Takes a backward pass through `function(*inputs)`, itself differentiable if grad mode is on.

    There is one upstream gradient for each of the function's outputs, None where that is unused.
    """
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # One input may derive from another. Aliases keep that path out, for the outer pass to follow once.
        aliases = [None if tensor is None else tensor.view_as(tensor) for tensor in inputs]
        outputs = function(*aliases)
        used = [
            (output, upstream)
            for output, upstream in zip([outputs] if len(upstreams) == 1 else outputs, upstreams, strict=True)
            if upstream is not None and output.requires_grad
        ]
        if not used:
            return [None] * len(inputs)
        roots, seeds = zip(*used, strict=True)
        wanted = [alias for alias in aliases if alias is not None and alias.requires_grad]
        gradients = iter(
            torch.autograd.grad(roots, wanted, seeds, create_graph=create_graph, allow_unused=True)
        )
    return [next(gradients) if alias is not None and alias.requires_grad else None for alias in aliases]


def differentiable(kernel: Callable[..., Any], reference: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """Computes `reference(*inputs)` by `kernel`. Derivatives beyond the first come from the reference.

    `kernel(*inputs)` returns the value, and a function that takes the value's gradient to those of the inputs.
    """
    return _KernelWithReference.apply(kernel, reference, *inputs)


class _KernelWithReference(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, kernel: Callable[..., Any], reference: Callable[..., Tensor], *inputs: Tensor
    ) -> Tensor:
        value, ctx.kernel_backward = kernel(*inputs)
        ctx.reference = reference
        ctx.save_for_backward(*inputs)
        return value

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors  # raises if one has changed since
        if backward_needs_reference(upstream):
            return None, None, *reference_gradients(ctx.reference, inputs, upstream)
        return None, None, *ctx.kernel_backward(upstream)
