"""Everything that a training step changes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer


@dataclass
class TrainingState:
    """Batches and dropout depend only on the seed and `step`, so no random state is kept."""

    modules: Sequence[nn.Module]
    optimizers: Sequence[Optimizer]
    scaler: torch.amp.GradScaler = field(default_factory=lambda: torch.amp.GradScaler(enabled=False))
    step: int = 0

    def tensors(self) -> list[Tensor]:
        """They keep their addresses from step to step. An optimizer makes its own at its first step."""
        found = [buffer for module in self.modules for buffer in module.buffers()]
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                for flat in group["params"]:
                    found += [flat.detach(), *optimizer.state.get(flat, {}).values()]
        if self.scaler.is_enabled():
            found += [self.scaler._scale, self.scaler._growth_tracker]  # type: ignore[list-item]
        return [tensor for tensor in found if tensor is not None]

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
        """Call it before the first step: the optimizers get new tensors, which a captured graph would miss."""
        self.load_modules(state["modules"])
        for optimizer, saved in zip(self.optimizers, state["optimizers"], strict=True):
            rates = [group["lr"] for group in optimizer.param_groups]
            optimizer.load_state_dict(saved)
            for group, rate in zip(optimizer.param_groups, rates, strict=True):
                group["lr"] = rate.copy_(group["lr"])  # stays on the device
        self.scaler.load_state_dict(state["scaler"])
        self.step = state["step"]
