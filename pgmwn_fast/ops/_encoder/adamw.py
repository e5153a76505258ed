"""AdamW that keeps a low-precision copy of its weights current."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from pgmwn_fast.ops.dispatch import OPTIMIZER, has_triton
from pgmwn_fast.ops.extension import triton_kernels


class CopyingAdamW(torch.optim.AdamW):
    """For groups of one flat buffer each, with learning rates that are tensors. torch's own step is the reference."""

    def __init__(
        self, groups: list[dict[str, Any]], weight_decay: float, copies: Mapping[Tensor, Tensor]
    ) -> None:
        """After each step, `copies[flat]` holds the new weights of `flat` in its own dtype."""
        super().__init__(
            groups, weight_decay=weight_decay, fused=True, capturable=groups[0]["params"][0].is_cuda
        )
        self.copies = copies

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        # A gradient scaler announces itself by `found_inf`, and leaves it to the step to unscale or to skip.
        is_scaled = getattr(self, "found_inf", None) is not None
        if has_triton(OPTIMIZER, self.param_groups[0]["params"][0]) and not is_scaled:
            self.kernel_step()
        else:
            self.reference_step()

    def reference_step(self) -> None:
        super().step()
        for flat, copy in self.copies.items():
            copy.copy_(flat.detach())

    def kernel_step(self) -> None:
        flats = [group["params"][0] for group in self.param_groups]
        for flat in flats:
            if not self.state[flat]:
                step = flat.new_zeros((), dtype=torch.float32)
                self.state[flat] = {
                    "step": step,
                    "exp_avg": torch.zeros_like(flat),
                    "exp_avg_sq": torch.zeros_like(flat),
                }
        torch._foreach_add_([self.state[flat]["step"] for flat in flats], 1)
        for flat, group in zip(flats, self.param_groups, strict=True):
            state = self.state[flat]
            tensors = (
                flat,
                flat.grad,
                (state["exp_avg"], state["exp_avg_sq"]),
                self.copies.get(flat),
                state["step"],
            )
            triton_kernels("adamw").adamw(
                *tensors, group["lr"], group["betas"], group["eps"], group["weight_decay"]
            )
