"""Runs and compiles Triton kernels, and code that insists on CUDA, without a GPU."""
