"""Replays whole training steps from CUDA graphs, one per kind of step and set of input shapes."""

import logging
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import torch
from torch import Tensor

from pgmwn_fast.training.job import StepInputs
from pgmwn_fast.training.state import TrainingState

Step = Callable[[StepInputs], Tensor]
"""Takes its inputs on the device, updates the state in place, and returns the loss."""

# Against the size of the step itself. Atomic sums differ from run to run, and Adam magnifies that.
_TOLERANCE = 0.1

logger = logging.getLogger(__name__)


@dataclass
class _Graph:
    graph: torch.cuda.CUDAGraph
    inputs: StepInputs
    loss: Tensor

    def replay(self, inputs: StepInputs) -> Tensor:
        for slot, value in zip(self.inputs.tensors, inputs.tensors, strict=True):
            slot.copy_(value.pin_memory(), non_blocking=True)
        self.graph.replay()
        return self.loss


class StepRunner:
    """Runs a step on inputs from the host. With graphs, `device` must be the current one.

    With `use_graphs`, a kind of step runs eagerly the first time, which compiles its kernels and makes the
    optimizers' state. The second time it is captured, and the replay is compared with an eager step from the
    same state. After a mismatch or a failed capture, every step is eager.
    """

    def __init__(self, step: Step, state: TrainingState, device: torch.device, use_graphs: bool) -> None:
        self._step, self._state, self._device = step, state, device
        self.use_graphs = use_graphs
        self._graphs: dict[Hashable, _Graph | None] = {}
        # No step's temporaries outlive it, so the graphs can share their memory in any order.
        self._pool = torch.cuda.graph_pool_handle() if use_graphs else None
        self._stream = torch.cuda.Stream(device) if use_graphs else None

    def __call__(self, inputs: StepInputs) -> Tensor:
        """Returns the loss, which is valid until the next call."""
        if not self.use_graphs:
            return self._run_eagerly(inputs)
        kind = inputs.perturbs_weights, *(value.shape for value in inputs.tensors)
        graph = self._graphs.get(kind)
        if graph is not None:
            return graph.replay(inputs)
        # Autograd ties a parameter to the stream of its first use, so warm up on the stream that captures.
        assert self._stream is not None
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            is_warm = kind in self._graphs
            loss = self._capture_and_check(kind, inputs) if is_warm else self._run_eagerly(inputs)
        torch.cuda.current_stream().wait_stream(self._stream)
        self._graphs.setdefault(kind, None)
        return loss

    def _run_eagerly(self, inputs: StepInputs) -> Tensor:
        return self._step(inputs.to(self._device))

    def _capture_and_check(self, kind: Hashable, inputs: StepInputs) -> Tensor:
        before, random_state = self._state.snapshot(), torch.cuda.get_rng_state()
        loss = self._run_eagerly(inputs).clone()
        expected = self._state.snapshot()
        try:
            captured = self._capture(inputs)
            # Work that escaped the capture has run already, and must not pass for the replay's.
            self._state.restore(before)
            torch.cuda.set_rng_state(random_state)
            captured.replay(inputs)
            agrees = torch.stack(list(map(_agrees, self._state.tensors(), expected, before))).all()
            problem = None if agrees else "its replay differs from the eager step"
        except RuntimeError as error:
            problem = str(error).partition("\n")[0]
            self._state.abandon_step()
        if problem is None:
            self._graphs[kind] = captured
        else:
            logger.warning("A CUDA graph of the step failed (%s). Going on without graphs.", problem)
            self.use_graphs = False
            self._graphs.clear()
        self._state.restore(expected)
        return loss

    def _capture(self, inputs: StepInputs) -> _Graph:
        graph, slots = torch.cuda.CUDAGraph(), inputs.to(self._device)
        try:
            # In the default mode, another thread that uses the GPU, say to predict, would break the capture.
            with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                return _Graph(graph, slots, self._step(slots))
        except RuntimeError:
            _release_generator(self._device)
            raise


def _release_generator(device: torch.device) -> None:
    """A capture that CUDA invalidated leaves the generator's state marked as capturing, and every draw then fails."""
    if device.type == "cuda":
        generator = torch.cuda.default_generators[torch.cuda.current_device()]
        generator.graphsafe_set_state(generator.clone_state())


def _agrees(found: Tensor, expected: Tensor, before: Tensor) -> Tensor:
    dtype = torch.promote_types(found.dtype, torch.float32)
    found, expected, before = (tensor.to(dtype) for tensor in (found, expected, before))
    error, change = (found - expected).norm(), (expected - before).norm()
    # A step that is not finite is the loop's to report.
    return (error <= _TOLERANCE * change + 1e-7 * expected.norm()) | ~change.isfinite()
