"""Holds everything that a training step changes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from pgmwn_fast.ops._encoder.adamw import CopyingAdamW
from pgmwn_fast.ops._encoder.low_precision import kept_current


@dataclass
class TrainingState:
    """Batches and dropout depend only on the seed and `step`, so no random state is kept."""

    modules: Sequence[nn.Module]
    optimizers: Sequence[Optimizer]
    scaler: torch.amp.GradScaler = field(default_factory=lambda: torch.amp.GradScaler(enabled=False))
    step: int = 0

    def tensors(self) -> list[Tensor]:
        """Lists the state's tensors, which keep their addresses. An optimizer makes its own at its first step."""
        found = [buffer for module in self.modules for buffer in module.buffers()]
        found += self._low_precision_copies().values()
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                for flat in group["params"]:
                    found += [flat.detach(), *optimizer.state.get(flat, {}).values()]
        if self.scaler.is_enabled():
            found += [self.scaler._scale, self.scaler._growth_tracker]  # type: ignore[list-item]
        return [tensor for tensor in found if tensor is not None]

    def _low_precision_copies(self) -> dict[Tensor, Tensor]:
        keepers = [optimizer for optimizer in self.optimizers if isinstance(optimizer, CopyingAdamW)]
        return {flat: copy for optimizer in keepers for flat, copy in optimizer.copies.items()}

    @contextmanager
    def training(self) -> Iterator[None]:
        """Wraps a run of steps, in which nothing else may change the weights."""
        for module in self.modules:
            module.train()
        with kept_current(self._low_precision_copies()):
            yield

    def abandon_step(self) -> None:
        """Forgets a step that raised an error half way. Otherwise the scaler would refuse the next one."""
        if self.scaler.is_enabled():
            self.scaler._per_optimizer_states.clear()
        for optimizer in self.optimizers:
            for name in ("grad_scale", "found_inf"):
                vars(optimizer).pop(name, None)

    def snapshot(self) -> list[Tensor]:
        return [tensor.clone() for tensor in self.tensors()]

    def restore(self, snapshot: Sequence[Tensor]) -> None:
        for tensor, saved in zip(self.tensors(), snapshot, strict=True):
            tensor.copy_(saved)

    def module_states(self) -> list[dict[str, Any]]:
        return [module.state_dict() for module in self.modules]

    def load_modules(self, states: Sequence[dict[str, Any]]) -> None:
        for module, state in zip(self.modules, states, strict=True):
            module.load_state_dict(state)

    def state_dict(self) -> dict[str, Any]:
        return {
            "modules": self.module_states(),
            "optimizers": [optimizer.state_dict() for optimizer in self.optimizers],
            "scaler": self.scaler.state_dict(),
            "step": self.step,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Loads a state that may come from another device or precision.

        Call it before the first step: the optimizers get new tensors, which a captured graph would miss.
        """
        self.load_modules(state["modules"])
        for optimizer, saved in zip(self.optimizers, state["optimizers"], strict=True):
            # A group's settings follow from the run's options and its device, so they stay as they are.
            groups = [dict(group) for group in optimizer.param_groups]
            optimizer.load_state_dict(saved)
            for group, own in zip(optimizer.param_groups, groups, strict=True):
                group.update(own)
        if state["scaler"]:  # it is empty unless that run was in float16
            self.scaler.load_state_dict(state["scaler"])
        self.step = state["step"]
