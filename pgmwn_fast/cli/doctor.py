"""Print versions and back ends, and check each kernel against its reference."""

import argparse
import platform
from collections.abc import Sequence
from importlib import metadata

from pgmwn_fast.cli.command import Parser, run_command
from pgmwn_fast.errors import UserError

_PACKAGES = ("pgmwn_fast", "torch", "transformers", "numpy", "scikit-learn", "triton", "tensorboard")


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _examine(device_name: str) -> int:
    """Prints the state of one device, and returns the number of its kernels that are wrong."""
    import torch

    from pgmwn_fast import ops
    from pgmwn_fast.training.hardware import mixed_precision

    device = torch.device(device_name)
    if device.type == "cuda":
        print(f"\ncuda: {torch.cuda.get_device_name()}, CUDA {torch.version.cuda}")
    else:
        print(f"\ncpu: {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} thread(s)")
    print("  --amp uses", str(mixed_precision(device) or torch.float32).removeprefix("torch."))
    offered, messages = ops.backends(device), ops.verify_kernels(device)
    wrong = [op for op, backend in ops.backends(device).items() if backend != offered[op]]
    for op, backend in offered.items():
        if op in wrong:
            verdict = "FAILED"
        elif backend == "torch":
            verdict = "no kernel to check"
        else:
            verdict = "matches the reference"
        print(f"  {op}: {backend}, {verdict}")
    for message in messages:
        print(f"  note: {message}")
    return len(wrong)


def _doctor(arguments: argparse.Namespace) -> None:
    print(f"Python {platform.python_version()} on {platform.platform()}")
    for package in _PACKAGES:
        print(package, _version(package))

    import torch

    wrong = _examine("cpu")
    if torch.cuda.is_available():
        wrong += _examine("cuda")
    else:
        print("\ncuda: no device")
    if wrong:
        raise UserError(f"{wrong} kernel(s) failed. Training is still right, on plain torch, but slower")


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(Parser("doctor", __doc__), _doctor, argv)
