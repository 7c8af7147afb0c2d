"""The layout of an explanation. The parent process writes those for crashes, without torch."""

import textwrap
from collections.abc import Iterable

from tritonbench_attn.gate.catalog import probes_of
from tritonbench_attn.problem import BaseCase

_LABEL, _TEXT = 12, 86  # columns


def entry(label: str, text: str, *, wrap: bool = True) -> str:
    """Formats a labelled paragraph. Without `wrap` its lines stay whole, as a command's must."""
    fitted = textwrap.wrap(text, _TEXT, break_long_words=False, break_on_hyphens=False)
    return f"{label + ':':{_LABEL}}" + f"\n{'':{_LABEL}}".join(fitted if wrap else text.split("\n"))


def opening(probe: str, case: BaseCase, found: str) -> str:
    fault = probes_of(case.family)[probe].looks_for
    purpose = entry("probe", f"{probe}, which looks for {fault}")
    return "\n".join([purpose, entry("case", case.id), entry("found", found)])


def undefined_loads(lines: Iterable[str]) -> str:
    return (
        f"it passes only if a masked load without `other` gives zeros, at {', '.join(lines)}. "
        "NVIDIA GPUs do so today, but Triton leaves those lanes undefined: pass other=0.0"
    )
