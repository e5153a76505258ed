"""Replays whole training steps from CUDA graphs, one per set of input shapes."""

import logging
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from pgmwn_fast.training.state import TrainingState

Step = Callable[[Sequence[Tensor]], Tensor]
"""Takes its inputs on the device, updates the state in place, and returns the loss."""

# Against the size of the step itself. Atomic sums differ from run to run, and Adam magnifies that.
_TOLERANCE = 0.1

logger = logging.getLogger(__name__)


@dataclass
class _Graph:
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    loss: Tensor

    def replay(self, inputs: Sequence[Tensor]) -> Tensor:
        for slot, value in zip(self.inputs, inputs, strict=True):
            slot.copy_(value.pin_memory(), non_blocking=True)
        self.graph.replay()
        return self.loss


class StepRunner:
    """Runs a step on inputs from the host.

    With `use_graphs`, a set of shapes runs eagerly the first time, which compiles its kernels and makes the
    optimizers' state. The second time it is captured, and the replay is compared with an eager step from the
    same state. After a mismatch, every step is eager.
    """

    def __init__(self, step: Step, state: TrainingState, device: torch.device, use_graphs: bool) -> None:
        self._step, self._state, self._device = step, state, device
        self.use_graphs = use_graphs
        self._graphs: dict[Hashable, _Graph | None] = {}
        # No step's temporaries outlive it, so the graphs can share their memory in any order.
        self._pool = torch.cuda.graph_pool_handle() if use_graphs else None
        self._stream = torch.cuda.Stream() if use_graphs else None

    def __call__(self, inputs: Sequence[Tensor]) -> Tensor:
        """The loss is valid until the next call."""
        if not self.use_graphs:
            return self._run_eagerly(inputs)
        shapes = tuple(value.shape for value in inputs)
        if graph := self._graphs.get(shapes):
            return graph.replay(inputs)
        # Autograd ties a parameter to the stream of its first use, so warm up on the stream that captures.
        assert self._stream is not None
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            loss = (
                self._capture_and_check(shapes, inputs)
                if shapes in self._graphs
                else self._run_eagerly(inputs)
            )
        torch.cuda.current_stream().wait_stream(self._stream)
        self._graphs.setdefault(shapes, None)
        return loss

    def _run_eagerly(self, inputs: Sequence[Tensor]) -> Tensor:
        return self._step([value.to(self._device) for value in inputs])

    def _capture_and_check(self, shapes: Hashable, inputs: Sequence[Tensor]) -> Tensor:
        before, random_state = self._state.snapshot(), torch.cuda.get_rng_state()
        loss = self._run_eagerly(inputs)
        expected = self._state.snapshot()
        self._state.restore(before)

        try:
            captured = self._capture(inputs)
            torch.cuda.set_rng_state(random_state)
            captured.replay(inputs)
            agrees = all(map(_agrees, self._state.tensors(), expected, before))
            problem = None if agrees else "its replay differs from the eager step"
        except RuntimeError as error:
            problem = str(error).partition("\n")[0]
        if problem is None:
            self._graphs[shapes] = captured
        else:
            logger.warning("A CUDA graph of the step failed (%s). Going on without graphs.", problem)
            self.use_graphs = False
            self._graphs.clear()
        self._state.restore(expected)
        return loss

    def _capture(self, inputs: Sequence[Tensor]) -> _Graph:
        graph, slots = torch.cuda.CUDAGraph(), [value.to(self._device) for value in inputs]
        with torch.cuda.graph(graph, pool=self._pool, stream=self._stream):
            return _Graph(graph, slots, self._step(slots))


def _agrees(found: Tensor, expected: Tensor, before: Tensor) -> bool:
    dtype = torch.promote_types(found.dtype, torch.float32)
    found, expected, before = (tensor.to(dtype) for tensor in (found, expected, before))
    error, change = (found - expected).norm(), (expected - before).norm()
    # A step that is not finite is the loop's to report.
    return bool((error <= _TOLERANCE * change + 1e-7 * expected.norm()) | ~change.isfinite())
