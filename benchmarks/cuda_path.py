"""Makes CPU tensors take the code path of a GPU, for machines that have none.

The Triton kernels are then chosen and launched as on a GPU, so something must stand in for it: Triton's
interpreter, or a launch that only counts or compiles.
"""

from contextlib import contextmanager
from unittest.mock import patch

import torch

from pgmwn_fast.ops import dispatch


def _wide_bmm(left, right, out_dtype, *, out):
    return out.copy_(left.to(out_dtype) @ right.to(out_dtype))


@contextmanager
def cuda_path_on_cpu():
    kernels = dispatch.KERNELS["cuda"] | {
        dispatch.LDAM: "cpp"
    }  # one source serves the C++ and the CUDA kernel
    library = torch.library.Library("aten", "IMPL")
    library.impl("bmm.dtype_out", _wide_bmm, "CPU")  # torch has it for CUDA alone
    try:
        with patch.dict(dispatch.KERNELS, cpu=kernels), patch.object(dispatch, "_TRITON_INTERPRETS", True):
            yield
    finally:
        library._destroy()
