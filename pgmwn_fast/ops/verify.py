"""Checks each kernel against its reference on the machine at hand."""

import logging
from functools import cache

import torch

from pgmwn_fast.ops.dispatch import KERNELS, LAYERS, backends, obstacle, switched_off
from pgmwn_fast.ops.trials import TRIALS, Trial

_TOLERANCES = {torch.float64: 1e-4, torch.float32: 1e-4, torch.bfloat16: 2e-2, torch.float16: 4e-3}

logger = logging.getLogger(__name__)


def _fault(op: str, kernel: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """Describes how the kernels of `op` fail in `dtype`, or returns None if they are right."""
    expected = TRIALS[op](Trial("torch", device, dtype))
    try:
        actual = TRIALS[op](Trial(kernel, device, dtype))
    except Exception as error:  # Compilers and drivers raise all kinds.
        first_line = str(error).strip().partition("\n")[0]
        return f"failed to run ({type(error).__name__}: {first_line})"
    for ours, theirs in zip(actual, expected, strict=True):
        ours, theirs = ours.detach().float(), theirs.detach().float()
        difference = float((ours - theirs).abs().max() / theirs.abs().max())
        if not difference <= _TOLERANCES[dtype]:
            return f"differs from the reference by a relative {difference:.1e} in {dtype}"
    return None


def verify_kernels(
    device: torch.device | str, dtypes: tuple[torch.dtype, ...] = (torch.float32, torch.bfloat16)
) -> list[str]:
    """Runs each kernel for `device` against its reference in `dtypes`, and switches off any that is wrong.

    From then on `impl="auto"` takes the reference for it, for the rest of the process. Returns a line for
    each such kernel and for each back end that is missing; an empty list means that all is well.
    """
    device = torch.device(device)
    reasons = {obstacle(kernel, device) for kernel in KERNELS.get(device.type, {}).values()}
    messages = [f"{reason}: using plain torch instead" for reason in sorted(filter(None, reasons))]
    for op in backends(device):
        messages += _verify(op, device, dtypes)
    return messages


@cache
def verify_layers_once(device: torch.device, dtype: torch.dtype) -> None:
    """Checks the encoder's kernels before a model first runs on them. Triton compiles only then, which can fail."""
    for message in _verify(LAYERS, device, (dtype,)):
        logger.warning(message)


def _verify(op: str, device: torch.device, dtypes: tuple[torch.dtype, ...]) -> list[str]:
    kernel = backends(device)[op]
    if kernel == "torch":
        return []
    with torch.inference_mode(False), torch.enable_grad():
        for dtype in dtypes:
            fault = _fault(op, kernel, device, dtype)
            if fault:
                switched_off.add((op, device.type))
                return [f"the {kernel} kernel of {op} {fault}: using plain torch instead"]
    return []
