"""The Triton kernels and the compiled modules behind `pgmwn_fast.ops`. Only the submodules import Triton."""
