"""Runs a forward pass and turns it into `SampleGradients`, for self-taping models and for stock ones."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from pgmwn_fast.meta.tape import Tape, recording
from pgmwn_fast.meta.tape.observer import SkippingRows, observing
from pgmwn_fast.meta.tape.ownership import assign_rows
from pgmwn_fast.meta.tape.routing import Routes, find_routes, leaf_of, walk
from pgmwn_fast.meta.tape.sample_gradients import SampleGradients

Forward = Callable[[], tuple[Tensor, Any]]
"""Returns the losses [N, K] and the weight net's input."""
Recording = tuple[Tensor, Any, SampleGradients]


def record_own_tape(
    forward: Forward, parameters: Sequence[Tensor], loss_scale: Tensor | float, keep_graph: bool = False
) -> Recording:
    tape: Tape = []
    with recording(tape):
        losses, features = forward()
    return (
        losses,
        features,
        SampleGradients(losses, find_routes(losses, tape, parameters), loss_scale, keep_graph),
    )


class StockRecorder:
    """Watches any model. Each pass is judged by itself, since what a model does can change from batch to batch."""

    def __init__(self, model: nn.Module, use_tape: bool, device: torch.device) -> None:
        self._model, self._use_tape = model, use_tape
        self._gpus = [device] if device.type == "cuda" else []
        self._needs_plain_attention = False
        self._until_step_ends = ExitStack()
        self._had_silent_rows = False

    def at_its_quickest(self) -> AbstractContextManager[Any]:
        """Wraps a forward pass. It changes no result, so the last batch may stand in for this one."""
        return SkippingRows() if self._had_silent_rows else nullcontext()

    @contextmanager
    def one_step(self) -> Iterator[None]:
        """Keeps one attention kernel for all passes of a step. A checkpointed block runs again in each of them."""
        with self._until_step_ends:
            if self._needs_plain_attention:
                self._until_step_ends.enter_context(sdpa_kernel(SDPBackend.MATH))
            yield

    def __call__(
        self,
        forward: Forward,
        parameters: Sequence[Tensor],
        loss_scale: Tensor | float,
        keep_graph: bool = False,
    ) -> Recording:
        undo = self._undo_point()
        losses, features, routes = self._observe(forward, parameters)
        if not self._needs_plain_attention and _differentiates_fused_attention_twice(losses, routes):
            del losses, features, routes
            undo()
            self._needs_plain_attention = True
            self._until_step_ends.enter_context(sdpa_kernel(SDPBackend.MATH))
            losses, features, routes = self._observe(forward, parameters)
        gradients = SampleGradients(losses, routes, loss_scale, keep_graph, is_stock=True)
        self._had_silent_rows = gradients.has_silent_rows and not routes.general
        return losses, features, gradients

    def _observe(self, forward: Forward, parameters: Sequence[Tensor]) -> tuple[Tensor, Any, Routes]:
        tape: Tape = []
        with self.at_its_quickest(), observing(tape) as observer:
            losses, features = forward()
        if self._use_tape:
            assign_rows(losses, observer.intact_calls(), observer.hooked)
        return losses, features, find_routes(losses, tape, parameters)

    def _undo_point(self) -> Callable[[], None]:
        """Returns what takes back a forward pass's changes to the running statistics and the random state."""
        buffers = {buffer: buffer.clone() for buffer in self._model.buffers()}
        state, gpu_states = torch.get_rng_state(), {gpu: torch.cuda.get_rng_state(gpu) for gpu in self._gpus}

        def undo() -> None:
            for buffer, earlier in buffers.items():
                buffer.data = earlier
            torch.set_rng_state(state)
            for gpu, gpu_state in gpu_states.items():
                torch.cuda.set_rng_state(gpu_state, gpu)

        return undo


def _differentiates_fused_attention_twice(losses: Tensor, routes: Routes) -> bool:
    """Tells whether a parameter on the general path lies behind fused attention, which has no second derivative."""
    nodes = walk([losses.grad_fn], {}) if routes.general else []
    fused = [node for node in nodes if "ScaledDotProduct" in node.name()]
    is_behind = not {leaf_of(node) for node in walk(fused, {})}.isdisjoint(routes.general)
    return is_behind or any("ScaledDotProduct" in node.name() for node in routes.derived_nodes)
