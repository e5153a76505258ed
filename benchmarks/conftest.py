"""The benchmark harness: `pytest benchmarks/ [--full] [--figures FILE]`.

A benchmark checks its result, then hands `compare` a case name, our callable and its named peers:

    @pytest.mark.parametrize("size", [32, pytest.param(4096, marks=pytest.mark.full)])
    def test_step(compare, device, size):
        ...
        compare(f"size {size}", our_step, {"higher": their_step}, group="training step", rounds=5)

Callables take no arguments. Each round runs all of them in turn, so a noisy machine slows all alike.
Without `rounds`, quick callables are repeated for a few seconds. With it, every callable is called exactly
`warmup + rounds + 1` times (the last call measures memory), which suits slow or stateful ones.
If the peers do only `peer_share` of our work, their times are scaled up to match. If a call takes several
`steps`, the time of one is reported. `compare` saves all figures so far with the hardware, and returns the
`Comparison`. The run ends with a table per group.

Fixtures: `device` is the GPU if there is one; `full` tells whether `--full` was given.
Cases marked `full` run only then. Helper modules are imported relatively (`from .timing import ...`).
"""

from pathlib import Path

import pytest
import torch

from . import figures
from .timing import measure

_COMPARISONS = pytest.StashKey[list]()


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="add the large shapes and models")
    parser.addoption("--figures", default=".benchmarks/figures.json", help="where to save the figures")


def pytest_configure(config):
    config.addinivalue_line("markers", "full: runs only with --full")
    config.stash[_COMPARISONS] = []
    # pytest-benchmark's own table would repeat our column without the peers.
    config.option.benchmark_quiet = True


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("full")])
        items[:] = [item for item in items if not item.get_closest_marker("full")]


@pytest.fixture(scope="session")
def device():
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(scope="session")
def full(pytestconfig):
    return pytestconfig.getoption("--full")


@pytest.fixture
def compare(benchmark, device, request):
    def run(case, ours, peers, *, group=None, rounds=None, warmup=2, peer_share=1.0, steps=1):
        if benchmark.disabled:
            pytest.skip("timing is disabled")
        benchmark.group = group or request.path.stem.removeprefix("test_")
        comparison = measure(benchmark, case, ours, peers, device, rounds, warmup)
        comparison.ours.seconds = [seconds / steps for seconds in comparison.ours.seconds]
        for peer in comparison.peers.values():
            peer.seconds = [seconds / steps / peer_share for seconds in peer.seconds]
        comparisons = request.config.stash[_COMPARISONS]
        comparisons.append(comparison)
        figures.save(Path(request.config.getoption("--figures")), figures.hardware(), comparisons)
        return comparison

    return run


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    comparisons = config.stash[_COMPARISONS]
    if not comparisons:
        return
    hardware = figures.hardware()
    terminalreporter.section("median time, peak memory of one call, and peer time / our time")
    for line in figures.table(comparisons):
        terminalreporter.line(line)
    terminalreporter.line(", ".join(f"{name}: {value}" for name, value in hardware.items()))
    terminalreporter.line(f"saved to {config.getoption('--figures')}")
