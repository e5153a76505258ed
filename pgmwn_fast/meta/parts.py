"""Runs a batch that is split over ranks and micro-batches, with the results of the whole batch."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from pgmwn_fast.meta.exchange import Done, all_reducing, merge_across_ranks
from pgmwn_fast.meta.tape import FirstOrderTape, Tape, recording
from pgmwn_fast.meta.tape.stacked import stacked_backward, stacks_layers
from pgmwn_fast.ops._encoder.destinations import gradients_into

Forward = Callable[[Any], tuple[Tensor, Any]]
"""Takes a micro-batch to its outputs [n, K], and to other tensors with a row per sample."""


class MicroBatch(NamedTuple):
    batch: Any
    rows: slice
    """Its place in the whole batch. A rank with no rows runs a stand-in sample, which counts for nothing."""


@dataclass(frozen=True)
class SplitBatch:
    parts: Sequence[MicroBatch]
    """This rank's micro-batches."""
    size: int = 0
    """The rows of the whole batch. It is not needed where the batch is whole."""
    spans_ranks: bool = False

    @classmethod
    def of(cls, batch: Any) -> "SplitBatch":
        return batch if isinstance(batch, cls) else cls([MicroBatch(batch, slice(None))])

    @property
    def is_whole(self) -> bool:
        return len(self.parts) == 1 and not self.spans_ranks

    def joined[Tree](self, of_parts: Sequence[Tree]) -> Tree:
        """Joins each part's tensors, alone or in tuples, into those of the whole batch."""
        if self.is_whole:
            return of_parts[0]
        leaves, structure = pytree.tree_flatten(of_parts[0])
        places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
        wholes = [leaves[place].new_zeros(self.size, *leaves[place].shape[1:]) for place in places]
        for part, values in zip(self.parts, map(pytree.tree_leaves, of_parts), strict=True):
            for whole, place in zip(wholes, places, strict=True):
                whole[part.rows] = values[place]  # a stand-in broadcasts to no rows
        if self.spans_ranks:
            wholes = merge_across_ranks(wholes)
        for place, whole in zip(places, wholes, strict=True):
            leaves[place] = whole
        return pytree.tree_unflatten(leaves, structure)

    def share(self, coefficients: Tensor, part: MicroBatch) -> Tensor:
        """Returns the part's rows of the whole batch's `coefficients`, or zeros for a stand-in."""
        rows = coefficients[part.rows]
        return rows if len(rows) else torch.zeros_like(coefficients[:1])

    def all_reducing(self, gradients: Mapping[Tensor, Tensor]) -> AbstractContextManager[Done]:
        return all_reducing(gradients) if self.spans_ranks else nullcontext(lambda _: None)


class ForwardBackward:
    """Takes the forward and backward passes of one batch.

    A single micro-batch keeps its graph between the two. Several would not fit in memory, so each is run again.
    """

    def __init__(
        self, batch: SplitBatch, device: torch.device, forward: Forward, again: Forward | None = None
    ) -> None:
        """`again` is for a micro-batch that `forward` has seen, if it must not see one twice."""
        self.batch, self._forward, self._again = batch, forward, again or forward
        self._device = device
        self._gpus = [device] if device.type == "cuda" else []
        self._random_states: dict[int, list[Tensor]] = {}
        self._kept: Tensor | None = None
        self._tape: Tape = []

    def forward(self, index: int) -> tuple[Tensor, Any]:
        """Runs one micro-batch, with the same dropout every time."""
        batch, states = self.batch.parts[index].batch, self._random_states.get(index)
        if states is None:
            if len(self.batch.parts) > 1:
                self._random_states[index] = [
                    torch.get_rng_state(),
                    *map(torch.cuda.get_rng_state, self._gpus),
                ]
            return self._forward(batch)
        with torch.random.fork_rng(self._gpus):
            torch.set_rng_state(states[0])
            for state, gpu in zip(states[1:], self._gpus, strict=True):
                torch.cuda.set_rng_state(state, gpu)
            return self._again(batch)

    def _forward_for_backward(self, index: int) -> tuple[Tensor, Any]:
        """On a GPU, a whole batch takes its weight gradients from a tape, in far fewer launches than autograd's."""
        if not (self.batch.is_whole and stacks_layers(self._device)):
            return self.forward(index)
        self._tape = FirstOrderTape()
        with recording(self._tape):
            return self.forward(index)

    def run(self) -> tuple[Tensor, Any]:
        """Returns what `forward` gives for the whole batch, detached."""
        results = []
        for index in range(len(self.batch.parts)):
            outputs, others = self._forward_for_backward(index)
            self._kept = outputs if len(self.batch.parts) == 1 else None
            results.append((outputs.detach(), others))
            del outputs  # and so its graph, before the next is made
        return self.batch.joined(results)

    def keep(self, outputs: Tensor) -> None:
        """Takes the outputs of `forward` on the only micro-batch, for `backward` to start from."""
        self._kept = outputs

    def backward(self, coefficients: Tensor, out: Mapping[Tensor, Tensor]) -> set[Tensor]:
        """Writes the gradient of sum(coefficients * outputs) into `out[parameter]`, and returns those in use."""
        parts, used = self.batch.parts, set[Tensor]()

        def write(gradients: Mapping[Tensor, Tensor]) -> None:
            earlier, fresh = gradients.keys() & used, gradients.keys() - used
            elsewhere = {p for p in fresh if gradients[p] is not out[p]}
            for chosen, operation in ((earlier, torch._foreach_add_), (elsewhere, torch._foreach_copy_)):
                if chosen:
                    operation(
                        [out[parameter] for parameter in chosen],
                        [gradients[parameter] for parameter in chosen],
                    )
            used.update(fresh)

        def write_and_send(parameter: Tensor, gradient: Tensor) -> None:
            write({parameter: gradient})
            done(parameter)

        with self.batch.all_reducing(out) as done, ExitStack() as hooks:
            for index, part in enumerate(parts):
                outputs = self._forward_for_backward(index)[0] if self._kept is None else self._kept
                tape, self._kept, self._tape = self._tape, None, []
                is_sent = self.batch.spans_ranks and part is parts[-1]
                if is_sent:
                    for parameter in out:
                        hooks.enter_context(parameter.register_hook(partial(write_and_send, parameter)))
                seed = self.batch.share(coefficients, part).to(outputs.dtype).expand_as(outputs)
                with gradients_into(out if index == 0 else {}):
                    written, gradients = stacked_backward(outputs, seed, tape, out)
                used.update(written)
                if not is_sent:
                    write(gradients)
                del outputs, gradients
            for unused in out.keys() - used:  # a flat optimizer would still see the old values
                out[unused].zero_()
        return used
