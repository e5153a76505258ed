"""Dropout from random bytes, which a kernel and its reference read alike. One draw gives eight of them."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pgmwn_fast.ops import extension


class Noise(NamedTuple):
    bytes: Tensor
    threshold: int
    """A byte below this drops its element, so the rate is rounded to 256ths."""


def draw_noise(shape: tuple[int, ...], rate: float, device: torch.device) -> Noise | None:
    if not (threshold := round(256 * rate)):
        return None
    size = math.prod(shape)
    words = torch.empty(-(-size // 8), dtype=torch.int64, device=device).random_(-(2**63), None)
    return Noise(words.view(torch.uint8)[:size].view(shape), threshold)


def dropped(values: Tensor, noise: Noise | None) -> Tensor:
    if noise is None:
        return values
    return (values * (256 / (256 - noise.threshold))).where(noise.bytes >= noise.threshold, 0)


def for_kernel(noise: Noise | None) -> Any:
    return extension.cpu.Dropout(*((0, 0) if noise is None else (noise.bytes.data_ptr(), noise.threshold)))
