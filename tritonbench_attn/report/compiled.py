"""The compiler's figures as tables: as they are, or as they changed since a revision."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tabulate import tabulate

from tritonbench_attn.compiler.figures import Figures
from tritonbench_attn.report.text import libraries, one_line, wrap
from tritonbench_attn.results.repeats import group_by

NOTICE = "These are compiler figures, not speed. Spill is in bytes a thread"
_LEGEND = (
    "per score is the main loop's instructions for each query-key pair. * marks a kernel's first "
    "configuration."
)


def render_figures(kernels: Sequence[Figures], environment: Mapping[str, Any]) -> str:
    sections = []
    for title, members in by_launch(kernels).items():
        lines = [changed(k) if "before" in k else _plain(k) for k in members]
        table = tabulate(lines, "keys", floatfmt=".1f", missingval="-")
        notes = [wrap(note) for kernel in members for note in _notes(kernel)]
        sections.append("\n".join([title, table, *notes]))
    footer = f"{', '.join(libraries(environment))}. {NOTICE}; {_LEGEND}"
    return "\n\n".join([*sections, wrap(footer, hang=0)])


def by_launch(kernels: Sequence[Figures]) -> dict[str, list[Figures]]:
    return group_by(kernels, lambda k: f"{k['backend']} for {k['arch']}, {k['case_id']}")


def title_of(kernel: Figures) -> str:
    return f"{kernel['kernel']} ({_configuration(kernel)})"


def changed(kernel: Figures) -> dict[str, str]:
    """Each figure, as `old -> new` where the two differ."""
    before, now = kernel.get("before"), _compared(kernel)
    if not before:
        return now | {"kernel": f"{now['kernel']} (new)"}
    was = _compared(before)
    return {
        name: text if was[name] == text else f"{was[name]} -> {text}" for name, text in now.items()
    }


def _compared(kernel: Figures) -> dict[str, str]:
    shown = _plain(kernel) | {"instructions": kernel["instructions"]}
    shown["per score"] = shown.pop("per score")
    return {
        name: "-" if value is None else f"{value:.1f}" if isinstance(value, float) else str(value)
        for name, value in shown.items()
        if name not in ("tensor core", "TMA")
    }


def _plain(kernel: Figures) -> dict[str, object]:
    products = kernel["tensor_core_instructions"]
    is_marked = kernel["config"] and kernel["first_config"]
    return {
        "kernel": one_line(kernel["kernel"]),
        "config": _configuration(kernel) + "*" * bool(is_marked),
        "registers": kernel["registers"],
        "spill": kernel["spill_bytes"],
        "shared KiB": kernel["shared_bytes"] / 1024,
        "tensor core": f"{products} {kernel['tensor_core']}" if products else "none",
        "TMA": kernel["tma_instructions"],
        "per score": kernel["instructions_per_score"],
    }


def _configuration(kernel: Figures) -> str:
    tile = "x".join(map(str, kernel["config"].values()))
    return one_line(f"{tile} w{kernel['warps']} s{kernel['stages']}")


def _notes(kernel: Figures) -> Iterator[str]:
    if kernel["cannot_launch"]:
        yield f"{title_of(kernel)} cannot launch: {kernel['cannot_launch']}."
    if kernel["wgmma_serialised"]:
        yield f"{title_of(kernel)} waits for each wgmma before it starts the next."
    if any(loop["spill_instructions"] for loop in kernel["loops"]):
        yield f"{title_of(kernel)} spills inside a loop."
