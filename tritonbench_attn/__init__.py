"""Check, then time, attention kernels. The names here are the whole public API."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tritonbench_attn.api import benchmark, check
    from tritonbench_attn.backends.backend import annotate
    from tritonbench_attn.emulator.emulate import emulate
    from tritonbench_attn.errors import UsageError
    from tritonbench_attn.families.linear.case import LinearCase
    from tritonbench_attn.families.registration import register_backend
    from tritonbench_attn.families.softmax.case import Case
    from tritonbench_attn.results.frame import load_results
    from tritonbench_attn.workloads.capturing.sdpa import capture
    from tritonbench_attn.workloads.operator import register_operator

__version__ = "0.2.0"
__all__ = [
    "Case",
    "LinearCase",
    "UsageError",
    "annotate",
    "benchmark",
    "capture",
    "check",
    "emulate",
    "load_results",
    "register_backend",
    "register_operator",
]

# Imported on first use, so that the command line starts without torch or pandas.
_HOMES = {
    "Case": "families.softmax.case",
    "LinearCase": "families.linear.case",
    "UsageError": "errors",
    "annotate": "backends.backend",
    "capture": "workloads.capturing.sdpa",
    "benchmark": "api",
    "check": "api",
    "emulate": "emulator.emulate",
    "load_results": "results.frame",
    "register_backend": "families.registration",
    "register_operator": "workloads.operator",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
