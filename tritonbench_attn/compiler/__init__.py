"""The `inspect` command: it compiles Triton kernels and reads figures from their machine code."""
