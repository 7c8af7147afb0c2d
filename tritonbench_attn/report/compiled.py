"""The compiler's figures as tables: as they are, or as they changed since a revision."""

from collections.abc import Iterator, Sequence

from tritonbench_attn.compiler.figures import Figures
from tritonbench_attn.report.table import Column, Line, Table, as_text
from tritonbench_attn.report.text import libraries, one_line, wrap
from tritonbench_attn.results.records import Environment
from tritonbench_attn.results.repeats import group_by

NOTICE = "These are compiler figures, not speed. Spill is in bytes a thread"
_LEGEND = (
    "per score is the main loop's instructions for each query-key pair. * marks a kernel's first "
    "configuration."
)

_KERNEL = Column("kernel", is_text=True)


def render_figures(kernels: Sequence[Figures], environment: Environment) -> str:
    sections = []
    for title, members in by_launch(kernels).items():
        notes = [wrap(note) for kernel in members for note in _notes(kernel)]
        sections.append("\n".join([title, *as_text(figures_table(members)), *notes]))
    footer = f"{', '.join(libraries(environment))}. {NOTICE}; {_LEGEND}"
    return "\n\n".join([*sections, wrap(footer, hang=0)])


def by_launch(kernels: Sequence[Figures]) -> dict[str, list[Figures]]:
    return group_by(kernels, lambda k: f"{k['backend']} for {k['arch']}, {k['case_id']}")


def title_of(kernel: Figures) -> str:
    return f"{kernel['kernel']} ({_configuration(kernel)})"


def figures_table(kernels: Sequence[Figures]) -> Table:
    return Table([Line(_changed(k) if "before" in k else _cells(k)) for k in kernels])


def _changed(kernel: Figures) -> dict[Column, str]:
    """Gives each figure as `old -> new` where the two differ."""
    before, now = kernel.get("before"), _cells(kernel, is_compared=True)
    if not before:
        return now | {_KERNEL: f"{now[_KERNEL]} (new)"}
    was = _cells(before, is_compared=True)
    return {
        column: text if was[column] == text else f"{was[column]} -> {text}"
        for column, text in now.items()
    }


def _cells(kernel: Figures, *, is_compared: bool = False) -> dict[Column, str]:
    """Formats a kernel's figures. A comparison has fewer, as it shows two of each."""
    config = _configuration(kernel)
    if kernel["config"] and kernel["first_config"]:
        config += "*"
    cells = {
        _KERNEL: kernel["kernel"],
        Column("config", is_text=True): config,
        Column("registers"): _figure(kernel["registers"]),
        Column("spill"): _figure(kernel["spill_bytes"]),
        Column("shared KiB"): _figure(kernel["shared_bytes"] / 1024),
    }
    if is_compared:
        cells[Column("instructions")] = _figure(kernel["instructions"])
    else:
        products = kernel["tensor_core_instructions"]
        kind = f"{products} {kernel['tensor_core']}" if products else "none"
        cells[Column("tensor core", is_text=True)] = kind
        cells[Column("TMA")] = _figure(kernel["tma_instructions"])
    cells[Column("per score")] = _figure(kernel["instructions_per_score"])
    return cells


def _figure(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.1f}" if isinstance(value, float) else str(value)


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
