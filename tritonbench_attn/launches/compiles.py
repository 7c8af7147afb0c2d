"""Notices when Triton compiles a kernel for a real GPU, rather than finding it in its cache."""

import importlib.util
from typing import Any

from tritonbench_attn.launches.targets import TARGETS

_architectures: list[str] = []  # of each compile since they were last taken


def listen() -> None:
    if importlib.util.find_spec("triton"):
        import triton

        triton.knobs.compilation.listener = _note


def take_architecture() -> str | None:
    """Returns the architecture of what has been compiled since the last call, if anything has."""
    latest = _architectures[-1] if _architectures else None
    _architectures.clear()
    return latest


def _note(*, src: Any, metadata: dict[str, Any], cache_hit: bool, **_: Any) -> None:
    # Inductor has its own pool of compilers, and writes its kernels only during the real call.
    module = getattr(getattr(src, "fn", None), "module", "")
    if cache_hit or module.startswith("torch._inductor"):
        return
    name = f"sm_{metadata['target'].arch}"
    if name in TARGETS:
        _architectures.append(name)
