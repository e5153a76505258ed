"""Implements dropout by random bytes, which a kernel and its reference read alike."""

import math
from typing import NamedTuple

import torch
from torch import Tensor


class Noise(NamedTuple):
    bytes: Tensor
    threshold: int
    """A byte below this drops its element, so the rate is rounded to 256ths."""


def seed_generator(device: torch.device, seed: int) -> None:
    """Seeds the generator of `device` alone. A CUDA graph copies its seed and offset to the device at each replay."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)
    else:
        torch.default_generator.manual_seed(seed)


def draw_noise(shape: tuple[int, ...], rate: float, device: torch.device) -> Noise | None:
    """Draws a byte per element, eight at a time. Returns None where the rate rounds to zero."""
    threshold = round(256 * rate)
    if not threshold:
        return None
    size = math.prod(shape)
    words = torch.empty(-(-size // 8), dtype=torch.int64, device=device).random_(-(2**63), None)
    return Noise(words.view(torch.uint8)[:size].view(shape), threshold)


def dropped(values: Tensor, noise: Noise | None) -> Tensor:
    if noise is None:
        return values
    return (values * (256 / (256 - noise.threshold))).where(noise.bytes >= noise.threshold, 0)


def for_kernel(noise: Noise | None) -> tuple[Tensor | None, int]:
    """Returns the two arguments by which a launcher takes its dropout."""
    return noise or (None, 0)
