"""Connects `Reweighter` to the model's optimizer: which parameters it trains, and when their gradients count."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

_is_stepping: ContextVar[bool] = ContextVar("is_stepping", default=False)


class OptimizerLink:
    """For a loop in which nobody else steps the optimizer, such as the trainer's."""

    def __init__(self, model: nn.Module, optimizer: Optimizer, scaler: torch.amp.GradScaler) -> None:
        self._model, self._optimizer, self._scaler = model, optimizer, scaler
        self._held_ids: list[list[int]] = []
        self._members: dict[int, list[Tensor]] = {}
        self.parameters: list[Tensor] = []
        """The model's, and any others that the optimizer holds."""
        # Existing gradients are written in place, since they may be views of a flat buffer.
        self._gradients: dict[Tensor, Tensor] = {p: p.grad for p in model.parameters() if p.grad is not None}

    def trained_groups(self) -> list[tuple[list[Tensor], Any]]:
        """Returns the parameters that the optimizer updates now, group by group, with their learning rates."""
        groups = self._optimizer.param_groups
        held_ids = [list(map(id, group["params"])) for group in groups]
        if held_ids != self._held_ids:
            self._held_ids, self._members = held_ids, self._find_members()
            outside = (parameter for members in self._members.values() for parameter in members)
            self.parameters = list(dict.fromkeys([*self._model.parameters(), *outside]))
        trained = {index: [p for p in members if p.requires_grad] for index, members in self._members.items()}
        found = [(members, groups[index]["lr"]) for index, members in trained.items() if members]
        if not found:
            raise ValueError("the optimizer holds no parameter of the model that requires a gradient")
        return found

    def _find_members(self) -> dict[int, list[Tensor]]:
        """Lists each group's tensors by its index. A flat buffer stands for the parameters that are views of it.

        They come in the model's order, the reverse of that in which a backward pass sends them to other ranks.
        """
        groups = self._optimizer.param_groups
        outside = {tensor: index for index, group in enumerate(groups) for tensor in group["params"]}
        held = dict(outside)
        by_storage = {tensor.untyped_storage()._cdata: tensor for tensor in held}
        members: dict[int, list[Tensor]] = {}
        for parameter in self._model.parameters():
            tensor = parameter if parameter in held else by_storage.get(parameter.untyped_storage()._cdata)
            if tensor is not None:
                members.setdefault(held[tensor], []).append(parameter)
                outside.pop(tensor, None)
        if not members:
            raise ValueError("the optimizer holds no parameter of the model")
        for tensor, index in outside.items():
            members.setdefault(index, []).append(tensor)
        return members

    def gradient_of(self, parameter: Tensor) -> Tensor:
        if parameter not in self._gradients:
            self._gradients[parameter] = torch.zeros_like(parameter)
        return self._gradients[parameter]

    def publish(self, used: set[Tensor]) -> None:
        """Sets each `.grad`. As after `backward`, an unused parameter has none, and so no decay."""
        for parameter in self.parameters:
            parameter.grad = self._gradients[parameter] if parameter in used else None

    @contextmanager
    def updating(self) -> Iterator[None]:
        """Steps the optimizer after the block, which publishes the gradients."""
        yield
        self._scaler.step(self._optimizer)
        self._scaler.update()


class SharedOptimizerLink(OptimizerLink):
    """For other people's loops, where a wrapper may hold a step back, or a framework may take it once more."""

    def __init__(self, model: nn.Module, optimizer: Optimizer, scaler: torch.amp.GradScaler) -> None:
        super().__init__(model, optimizer, scaler)
        if getattr(optimizer, "scaler", None) is not None:
            raise ValueError(
                "this optimizer unscales gradients that Reweighter has not scaled: use bfloat16, or give the bare "
                "optimizer and a GradScaler as `scaler`"
            )
        self._held_back, self._has_stepped = 0, False
        self._applied: set[Tensor] = set()
        """The parameters whose `.grad` is still the one that the optimizer has used."""
        self._watched: set[Tensor] = set()

        inner: Any = optimizer
        while hasattr(inner, "optimizer"):  # as in accelerate's and Lightning's wrappers
            inner = inner.optimizer
        self._sees_steps = hasattr(inner, "_optimizer_step_pre_hooks")
        if self._sees_steps:
            handle = inner.register_step_pre_hook(partial(_if_alive, weakref.WeakMethod(self._before_step)))
            inner._optimizer_step_pre_hooks.move_to_end(handle.id, last=False)
            weakref.finalize(self, handle.remove)

    @contextmanager
    def updating(self) -> Iterator[None]:
        """Gives the optimizer the mean gradient of this batch and of those for which it has not stepped."""
        earlier = {p: p.grad.clone() for p in self.parameters if self._held_back and p.grad is not None}
        torch.clear_autocast_cache()  # an outer autocast block keeps its casts of the earlier weights
        yield
        scaler, scale = self._scaler, self._scaler.get_scale()
        scaler.unscale_(self._optimizer)  # a fused optimizer would do so only after its hooks have run
        if earlier:
            self._average_with(earlier)
        self._has_stepped, token = not self._sees_steps, _is_stepping.set(True)
        try:
            scaler.step(self._optimizer)
        finally:
            _is_stepping.reset(token)
        scaler.update()
        torch.clear_autocast_cache()
        is_spent = self._has_stepped or scaler.get_scale() < scale  # or it overflowed
        self._held_back = 0 if is_spent else 1 + self._held_back * bool(earlier)
        self._applied = {p for p in self.parameters if is_spent and p.grad is not None}
        for parameter in self._applied - self._watched:
            hook = partial(_if_alive, weakref.WeakMethod(self._after_backward))
            weakref.finalize(self, parameter.register_post_accumulate_grad_hook(hook).remove)
            self._watched.add(parameter)

    def _average_with(self, earlier: dict[Tensor, Tensor]) -> None:
        for parameter in self.parameters:
            if parameter.grad is None and parameter in earlier:
                parameter.grad = self.gradient_of(parameter).zero_()
            if parameter.grad is not None:
                parameter.grad.add_(earlier.get(parameter, 0), alpha=self._held_back).div_(
                    self._held_back + 1
                )

    def _before_step(self, *_: Any) -> None:
        """Somebody else's step, such as that of `transformers.Trainer`, must not apply our gradients again."""
        if not _is_stepping.get():
            for parameter in self._applied:
                if parameter.grad is self._gradients[parameter]:
                    parameter.grad = None
        self._has_stepped, self._held_back = True, self._held_back * _is_stepping.get()
        self._applied = set()

    def _after_backward(self, parameter: Tensor) -> None:
        self._applied.discard(parameter)


def _if_alive(method: weakref.WeakMethod, *arguments: Any) -> None:
    """Lets a hook outlive a `Reweighter` without keeping it, and its buffers, alive."""
    alive = method()
    if alive is not None:
        alive(*arguments)
