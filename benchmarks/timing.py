"""Times callables side by side and measures their peak memory."""

import ctypes
import gc
import re
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

# A turn repeats a quick callable for this long, so that it runs on warm caches.
_TURN_SECONDS = 0.02
_CASE_SECONDS = 3.0
_MIN_ROUNDS, _MAX_ROUNDS = 3, 40


@dataclass
class Measurement:
    seconds: list[float]
    """Seconds per call, one figure per round."""
    peak_bytes: int | None
    """The most memory that one call held beyond what was held before it; None where that is unknown."""

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)


@dataclass
class Comparison:
    group: str
    case: str
    ours: Measurement
    peers: dict[str, Measurement]

    @property
    def ratios(self) -> dict[str, float]:
        """Each peer's time over ours."""
        return {name: peer.median / self.ours.median for name, peer in self.peers.items()}


def _status_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def peak_bytes(function: Callable[[], object], device: torch.device) -> int | None:
    """Allocated bytes on CUDA. On the CPU, resident bytes, so that a kernel's own scratch counts too."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        function()
        return torch.cuda.max_memory_allocated(device) - before
    try:
        # Freed pages go back to the system first, or the call would reuse them unseen.
        ctypes.CDLL("libc.so.6").malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    except OSError:
        function()
        return None
    before = _status_bytes("VmRSS")
    function()
    return max(_status_bytes("VmHWM") - before, 0)


def _synchronised(function: Callable[[], object], device: torch.device) -> Callable[[], None]:
    on_gpu = device.type == "cuda"

    def call() -> None:
        function()
        if on_gpu:
            torch.cuda.synchronize()

    return call


def _seconds_per_call(function: Callable[[], None], calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        function()
    return (time.perf_counter() - start) / calls


def measure(
    benchmark: Any,
    case: str,
    ours: Callable[[], object],
    peers: dict[str, Callable[[], object]],
    device: torch.device,
    rounds: int | None,
    warmup: int,
) -> Comparison:
    """pytest-benchmark times `ours`; the peers take their turns between its rounds."""
    functions = [_synchronised(function, device) for function in (ours, *peers.values())]
    for function in functions:
        for _ in range(warmup):
            function()

    calls = [1] * len(functions)
    if rounds is None:
        estimates = [_seconds_per_call(function, 1) for function in functions]
        calls = [max(int(_TURN_SECONDS / estimate), 1) for estimate in estimates]
        round_seconds = sum(max(estimate, _TURN_SECONDS) for estimate in estimates)
        rounds = min(max(int(_CASE_SECONDS / round_seconds), _MIN_ROUNDS), _MAX_ROUNDS)

    peer_seconds: list[list[float]] = [[] for _ in peers]

    def time_peers() -> None:
        for seconds, function, count in zip(peer_seconds, functions[1:], calls[1:], strict=True):
            seconds.append(_seconds_per_call(function, count))

    # With several iterations, pedantic() makes one more call at its end, for the return value.
    benchmark.pedantic(functions[0], teardown=time_peers, rounds=rounds, iterations=calls[0])
    all_seconds = [list(benchmark.stats.stats.data), *peer_seconds]
    our_measurement, *others = (
        Measurement(seconds, peak_bytes(function, device))
        for seconds, function in zip(all_seconds, functions, strict=True)
    )
    comparison = Comparison(benchmark.group, case, our_measurement, dict(zip(peers, others, strict=True)))
    benchmark.extra_info.update(peak_bytes=our_measurement.peak_bytes, ratios=comparison.ratios)
    return comparison
