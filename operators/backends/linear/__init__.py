"""Adapters for linear attention, one module for each library."""

import importlib

# Backends are shown in the order in which they register.
_ADAPTERS = ("eager", "fla", "vllm", "sglang", "flashinfer", "mamba_ssm")
for _adapter in _ADAPTERS:
    importlib.import_module(f"{__name__}.{_adapter}")
