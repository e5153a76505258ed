"""A batch in parts: across ranks, and as micro-batches within one. Results are those of the whole batch."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from pgmwn_fast.meta.exchange import Done, merge_across_ranks, summing

Tree = TypeVar("Tree")
Forward = Callable[[Any], tuple[Tensor, Any]]
"""From a part's batch to its outputs [n, K], and to other tensors with a row per sample."""


class Part(NamedTuple):
    batch: Any
    rows: slice
    """Its place in the whole batch. A rank with no rows runs a stand-in sample, which counts for nothing."""


@dataclass(frozen=True)
class SplitBatch:
    parts: Sequence[Part]
    """This rank's."""
    size: int = 0
    """Of the whole batch, unless that is the only part."""
    spans_ranks: bool = False

    @classmethod
    def of(cls, batch: Any) -> "SplitBatch":
        return batch if isinstance(batch, cls) else cls([Part(batch, slice(None))])

    @property
    def is_whole(self) -> bool:
        return len(self.parts) == 1 and not self.spans_ranks

    def joined(self, of_parts: Sequence[Tree]) -> Tree:
        """From each part's tensors, alone or in tuples, those of the whole batch."""
        if self.is_whole:
            return of_parts[0]
        leaves, structure = pytree.tree_flatten(of_parts[0])
        places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
        wholes = [leaves[place].new_zeros(self.size, *leaves[place].shape[1:]) for place in places]
        for part, values in zip(self.parts, map(pytree.tree_leaves, of_parts), strict=True):
            for whole, place in zip(wholes, places, strict=True):
                whole[part.rows] = values[place]  # a stand-in broadcasts to no rows
        for place, whole in zip(
            places, merge_across_ranks(wholes) if self.spans_ranks else wholes, strict=True
        ):
            leaves[place] = whole
        return pytree.tree_unflatten(leaves, structure)

    def share(self, whole: Tensor, part: Part) -> Tensor:
        """The part's rows of some coefficients."""
        return rows if len(rows := whole[part.rows]) else torch.zeros_like(whole[:1])

    def summing(self, gradients: Mapping[Tensor, Tensor]) -> AbstractContextManager[Done]:
        return summing(gradients) if self.spans_ranks else nullcontext(lambda _: None)


class Passes:
    """The forward passes of one batch. One part's graph is kept, and those of several are made for each use."""

    def __init__(
        self, batch: SplitBatch, device: torch.device, forward: Forward, again: Forward | None = None
    ) -> None:
        """`again` is for a part that `forward` has seen, if it must not see one twice."""
        self.batch, self._forward, self._again = batch, forward, again or forward
        self._gpus = [device] if device.type == "cuda" else []
        self._random_states: dict[int, list[Tensor]] = {}
        self._kept: Tensor | None = None

    def forward(self, index: int) -> tuple[Tensor, Any]:
        """Every pass over a part has the same dropout."""
        batch = self.batch.parts[index].batch
        if (states := self._random_states.get(index)) is None:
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

    def run(self) -> tuple[Tensor, Any]:
        """What `forward` gives for the whole batch, detached."""
        results = []
        for index in range(len(self.batch.parts)):
            outputs, others = self.forward(index)
            self._kept = outputs if len(self.batch.parts) == 1 else None
            results.append((outputs.detach(), others))
            del outputs  # and so its graph, before the next is made
        return self.batch.joined(results)

    def backward(self, coefficients: Tensor, out: Mapping[Tensor, Tensor]) -> set[Tensor]:
        """Writes the gradient of sum(coefficients * outputs) into `out[parameter]`, and returns those in use."""
        parts, used = self.batch.parts, set[Tensor]()

        def write(gradients: Mapping[Tensor, Tensor]) -> None:
            earlier, fresh = gradients.keys() & used, gradients.keys() - used
            for chosen, operation in ((earlier, torch._foreach_add_), (fresh, torch._foreach_copy_)):
                if chosen:
                    operation(
                        [out[parameter] for parameter in chosen],
                        [gradients[parameter] for parameter in chosen],
                    )
            used.update(fresh)

        def write_and_send(parameter: Tensor, gradient: Tensor) -> None:
            write({parameter: gradient})
            done(parameter)

        with self.batch.summing(out) as done, ExitStack() as hooks:
            for index, part in enumerate(parts):
                outputs, self._kept = self.forward(index)[0] if self._kept is None else self._kept, None
                if is_sent := self.batch.spans_ranks and part is parts[-1]:
                    for parameter in out:
                        hooks.enter_context(parameter.register_hook(partial(write_and_send, parameter)))
                seed = self.batch.share(coefficients, part).to(outputs.dtype).expand_as(outputs)
                gradients = torch.autograd.grad(outputs, list(out), seed, allow_unused=True)
                if not is_sent:
                    write(
                        {
                            p: gradient
                            for p, gradient in zip(out, gradients, strict=True)
                            if gradient is not None
                        }
                    )
                del outputs, gradients
            for unused in out.keys() - used:  # a flat optimizer would still see the old values
                out[unused].zero_()
        return used
