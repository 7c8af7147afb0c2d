"""The layout of an explanation. The parent process writes those for crashes, without torch."""

import textwrap
from collections.abc import Iterable, Iterator, Sequence

from tritonbench_attn.gate.catalog import probes_of
from tritonbench_attn.problem import BaseCase
from tritonbench_attn.results.records import ErrorMap, MapLine, Mark

_LABEL, _TEXT = 12, 86  # columns
_MAP_LINES = 8
MARK_MEANINGS = {
    Mark.WITHIN: "within budget",
    Mark.NEAR: "up to 4x budget",
    Mark.BEYOND: "over 4x budget",
    Mark.NOT_FINITE: "NaN or infinite",
}


def entry(label: str, text: str, *, wrap: bool = True) -> str:
    """Formats a labelled paragraph. Without `wrap` its lines stay whole, as a command's must."""
    fitted = textwrap.wrap(text, _TEXT, break_long_words=False, break_on_hyphens=False)
    return f"{label + ':':{_LABEL}}" + f"\n{'':{_LABEL}}".join(fitted if wrap else text.split("\n"))


def opening(probe: str, case: BaseCase, found: str) -> str:
    fault = probes_of(case.family)[probe].looks_for
    purpose = entry("probe", f"{probe}, which looks for {fault}")
    return "\n".join([purpose, entry("case", case.id), entry("found", found)])


def map_text(errors: ErrorMap) -> str:
    """Draws the errors: a line for each of the worst heads, a character for a run of positions."""
    worst = sorted(errors["lines"], key=_badness, reverse=True)[:_MAP_LINES]
    shown = [line for line in errors["lines"] if line in worst]
    width = max((len(head_label(line)) for line in shown), default=0)
    lines = [f"{map_title(errors)}, {errors['step']} to a character"]
    lines += [f"{head_label(line):{width}} |{line['marks']}|" for line in shown]
    lines += map_remarks(errors, shown)
    lines.append("   ".join(f"{mark} {meaning}" for mark, meaning in MARK_MEANINGS.items()))
    return "\n".join(lines)


def map_title(errors: ErrorMap) -> str:
    return f"{errors['tensor']}, {errors['position_name']}s 0 to {errors['length'] - 1}"


def head_label(line: MapLine) -> str:
    return f"seq {line['sequence']} head {line['head']}"


def map_remarks(errors: ErrorMap, shown: Sequence[MapLine]) -> Iterator[str]:
    """Says what a map of these lines does not show."""
    if hidden := errors["heads"] - len(shown):
        over = errors["heads_over_budget"] - sum(any(_badness(line)) for line in shown)
        yield f"and {hidden} more heads, {over} of them over budget"
    if not errors["heads_over_budget"]:
        yield "no row is over its own budget: the error is spread over all of them"


def _badness(line: MapLine) -> list[int]:
    return [line["marks"].count(mark) for mark in (Mark.NOT_FINITE, Mark.BEYOND, Mark.NEAR)]


def undefined_loads(lines: Iterable[str]) -> str:
    return (
        f"it passes only if a masked load without `other` gives zeros, at {', '.join(lines)}. "
        "NVIDIA GPUs do so today, but Triton leaves those lanes undefined: pass other=0.0"
    )
