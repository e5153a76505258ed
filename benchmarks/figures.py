"""Prints and saves the comparisons of a run."""

import json
import platform
import re
import statistics
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

import torch

from .timing import Comparison, Measurement

FLOOR = "products alone"
"""Timed like a peer, but its ratio is the share of our time that no engine could save."""


def hardware() -> dict[str, object]:
    cpu_info = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*:\s*(.+)", cpu_info.read_text()) if cpu_info.exists() else []
    return {
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else "none",
        "cpu": names[0] if names else platform.machine(),
        "vectors": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
        "python": platform.python_version(),
    }


def _cells(measurement: Measurement) -> list[str]:
    peak = "?" if measurement.peak_bytes is None else f"{measurement.peak_bytes / 1e6:,.1f}"
    return [f"{1e3 * measurement.median:,.3f} ms", f"{peak} MB"]


def _ratios_to_others(comparison: Comparison) -> list[float]:
    """Leaves out the floor and our own variants, whose names start with "ours"."""
    return [ratio for name, ratio in comparison.ratios.items() if not name.startswith((FLOOR, "ours"))]


def _group_table(group: str, comparisons: list[Comparison]) -> Iterator[str]:
    peers = list(dict.fromkeys(name for comparison in comparisons for name in comparison.peers))
    rows = [[group, "ours", "peak", *(title for name in peers for title in (name, "peak", "ratio"))]]
    for comparison in comparisons:
        rows.append([comparison.case, *_cells(comparison.ours)])
        for name in peers:
            peer = comparison.peers.get(name)
            rows[-1] += [*_cells(peer), f"{comparison.ratios[name]:.2f}x"] if peer else ["-"] * 3
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for case, *cells in rows:
        yield "  ".join([case.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])

    against_fastest = [min(ratios) for ratios in map(_ratios_to_others, comparisons) if ratios]
    if len(against_fastest) > 1:
        yield f"geometric mean against the fastest peer: {statistics.geometric_mean(against_fastest):.2f}x"
    yield ""


def table(comparisons: list[Comparison]) -> Iterator[str]:
    for group in dict.fromkeys(comparison.group for comparison in comparisons):
        yield from _group_table(
            group, [comparison for comparison in comparisons if comparison.group == group]
        )


def save(path: Path, hardware: dict[str, object], comparisons: list[Comparison]) -> None:
    cases = [asdict(comparison) | {"ratios": comparison.ratios} for comparison in comparisons]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"hardware": hardware, "cases": cases}, indent=1) + "\n")
