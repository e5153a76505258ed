"""Triton kernels behind `pgmwn_fast.ops`. Only the submodules import Triton."""
