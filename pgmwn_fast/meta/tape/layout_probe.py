"""Finds out, by experiment, which taped calls have rows that belong to one sample each.

Scale each sample's loss by its own factor. If a row belongs to one sample, its gradient scales by that
factor; if samples interact behind it, as in BatchNorm or `x - x.mean(0)`, it does not.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from pgmwn_fast.meta.tape import Call, Tape
from pgmwn_fast.meta.tape.rows import RegularRows, spread_over
from pgmwn_fast.meta.tape.sample_gradients import output_gradients

# Powers of two scale without rounding, so only the order of atomic sums is left to differ.
_FACTORS = [sign * 0.5**power for power in range(4) for sign in (1, -1)]
_TOLERANCE = {torch.float64: 1e-11, torch.float32: 1e-5, torch.float16: 1e-2, torch.bfloat16: 1e-2}


@dataclass
class Probe:
    fitting: list[list[RegularRows]]
    """Per call, the layouts that the experiment did not rule out."""
    is_conclusive: bool
    """A gradient of zero, or one that overflowed, fits every layout and proves nothing for later batches."""
    coarsest_dtype: torch.dtype


def norm(tensors: Iterable[Tensor]) -> float:
    return math.hypot(*(float(torch.linalg.vector_norm(tensor, dtype=torch.float64)) for tensor in tensors))


def sample_factors(losses: Tensor, generator: torch.Generator) -> Tensor:
    """[N], in the dtype and on the device of `losses`."""
    order = torch.randperm(len(losses), generator=generator, device="cpu") % len(_FACTORS)
    return torch.tensor(_FACTORS, device="cpu")[order].to(losses)


def candidate_layouts(call: Call, samples: int) -> tuple[RegularRows, ...]:
    found = []
    for axis, size in enumerate(call.shape):
        if size and size % samples == 0 and all(rule.allows(axis, len(call.shape)) for rule in call.rules):
            found.append(RegularRows(axis, samples))
            if size > samples:
                found.append(RegularRows(axis, samples, interleaved=True))
    return tuple(found[:1] if samples == 1 else found)


def probe_layouts(
    losses: Tensor,
    tape: Tape,
    candidates: Sequence[Sequence[RegularRows]],
    factors: Tensor,
    loss_scale: Tensor | float,
) -> Probe:
    seed = torch.ones_like(losses) * loss_scale
    plain = output_gradients(losses, tape, seed, keep_graph=True)
    scaled = output_gradients(losses, tape, seed * factors[:, None], keep_graph=True)
    reached = [gradient for gradient in plain if gradient is not None]
    coarsest = max({losses.dtype, *(gradient.dtype for gradient in reached)}, key=_TOLERANCE.__getitem__)

    def fits(rows: RegularRows, before: Tensor | None, after: Tensor | None) -> bool:
        if before is None or after is None:
            return False
        error = norm([after - before * spread_over(rows, factors, before)])
        return not error > _TOLERANCE[coarsest] * norm([after])

    fitting = [
        [rows for rows in options if fits(rows, before, after)]
        for options, before, after in zip(candidates, plain, scaled, strict=True)
    ]
    return Probe(fitting, all(0 < norm([gradient]) < math.inf for gradient in reached), coarsest)
