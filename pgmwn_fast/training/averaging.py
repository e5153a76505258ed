"""Averages of a model's weights: over the steps (EMA and SWA, Eq. 2-3 of MetaSoul), and over saved epochs."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

_SWA_START = 1 / 3  # of the steps
_LOWEST_CYCLE_SHARE = 0.1


@dataclass(frozen=True)
class SwaSchedule:
    """From a third of the way, the rate stops falling and the weights join the average after every `cycle` steps."""

    steps: int
    cycle: int
    is_cyclical: bool

    @property
    def start(self) -> int:
        return int(self.steps * _SWA_START)

    def rate_factor(self, step: int) -> float:
        """Returns the factor, from `start` on, on the rate that was reached there."""
        if not self.is_cyclical:
            return 1.0
        return 1 - (1 - _LOWEST_CYCLE_SHARE) * ((step - self.start) % self.cycle) / max(self.cycle - 1, 1)

    def share_after(self, step: int) -> float:
        """Returns the current weights' share in the average: 1 / (models so far + 1) as a cycle ends, else 0.

        Until the first cycle ends, the average simply follows the weights.
        """
        cycles, rest = divmod(step + 1 - self.start, self.cycle)
        if cycles < 1:
            return 1.0
        return 0.0 if rest else 1 / cycles


class WeightAverage(nn.Module):
    """Averages an optimizer's flat buffers, in their own dtype. It is updated between steps, outside any CUDA graph."""

    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__()
        self._weights = [flat.detach() for group in optimizer.param_groups for flat in group["params"]]
        for index, weights in enumerate(self._weights):
            self.register_buffer(str(index), weights.clone())

    def update(self, share: float) -> None:
        if share:
            torch._foreach_lerp_(list(self.buffers()), self._weights, share)

    @contextmanager
    def applied(self) -> Iterator[None]:
        current = [weights.clone() for weights in self._weights]
        torch._foreach_copy_(self._weights, list(self.buffers()))
        try:
            yield
        finally:
            torch._foreach_copy_(self._weights, current)


def mixed_state(states: Sequence[Mapping[str, Tensor]], weights: Sequence[float]) -> dict[str, Tensor]:
    """Returns the weighted mean of state dicts. Whole numbers, such as token ids, come from the first.

    After a resume, some lie on the host and others on the device.
    """
    mean, total = dict(states[0]), weights[0]
    for state, weight in zip(states[1:], weights[1:], strict=False):
        total += weight
        mean |= {
            name: mean[name].lerp(value.to(mean[name].device), weight / total)
            for name, value in state.items()
            if value.is_floating_point()
        }
    return mean
