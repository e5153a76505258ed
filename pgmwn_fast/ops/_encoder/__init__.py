"""The private ops that the packed encoder and the tape are built from.

An op runs a kernel if its caller passes `fused=True`, and else its plain-torch reference.
"""

from types import ModuleType

from torch import Tensor

from pgmwn_fast.ops._encoder import cpu
from pgmwn_fast.ops.dispatch import KERNELS, LAYERS
from pgmwn_fast.ops.extension import triton_kernels


def launchers(tensor: Tensor, triton_module: str) -> ModuleType:
    """Returns the module that launches an op's kernels on the device of `tensor`."""
    return triton_kernels(triton_module) if KERNELS[tensor.device.type][LAYERS] == "triton" else cpu
