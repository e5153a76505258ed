"""Serves as `SampleGradients` for a `SplitBatch`: from the tape of a single micro-batch, or by further passes."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import cast

from torch import Tensor

from pgmwn_fast.meta.direction import Direction
from pgmwn_fast.meta.parts import ForwardBackward
from pgmwn_fast.meta.tape import Tape, recording
from pgmwn_fast.meta.tape.recorders import Recording
from pgmwn_fast.meta.tape.sample_gradients import SampleGradients


def _as_if_recorded() -> AbstractContextManager[None]:
    """Records on a tape that keeps nothing. A recorded pass may take another attention kernel, with other dropout."""
    return recording(cast(Tape, deque(maxlen=0)))


class BatchGradients:
    def __init__(
        self,
        passes: ForwardBackward,
        record: Callable[..., Recording],
        parameters: Sequence[Tensor],
        loss_scale: Tensor | float,
        keep_graph: bool = False,
    ) -> None:
        """With `keep_graph`, `passes` can still take its backward pass without another forward one."""
        self._passes, self._batch, self._loss_scale = passes, passes.batch, loss_scale
        self._record = lambda index: record(
            partial(passes.forward, index), parameters, loss_scale, keep_graph
        )
        self._kept: SampleGradients | None = None
        if len(self._batch.parts) == 1:
            losses, features, self._kept = self._record(0)
            if keep_graph:
                passes.keep(losses)
            self.losses, self.features = self._batch.joined([(losses.detach(), features)])
        else:
            with _as_if_recorded():
                self.losses, self.features = passes.run()

    def weighted_grad(self, coefficients: Tensor, out: Mapping[Tensor, Tensor]) -> set[Tensor]:
        """Writes the gradient of sum(coefficients * losses) into `out`, and returns the parameters in use."""
        if self._kept is None:
            with _as_if_recorded():
                return self._passes.backward(coefficients * self._loss_scale, out)
        with self._batch.all_reducing(out) as done:
            self._kept.weighted_grad(self._batch.share(coefficients, self._batch.parts[0]), out, done)
        return self._kept.parameters

    def factorable_weights(self) -> set[Tensor]:
        return set() if self._kept is None else self._kept.factorable_weights()

    def dots(self, direction: Direction) -> Tensor:
        indices = range(len(self._batch.parts))
        return self._batch.joined(
            [(self._kept or self._record(index)[2]).dots(direction) for index in indices]
        )
