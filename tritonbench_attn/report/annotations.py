"""GitHub Actions' workflow commands, which put each cause beside the kernel's line in a diff."""

import re
from collections.abc import Iterator

from tritonbench_attn.phrases import printable, some
from tritonbench_attn.report import causes
from tritonbench_attn.report.change_table import interval_text
from tritonbench_attn.report.overview import Overview
from tritonbench_attn.report.text import percent_change
from tritonbench_attn.results.repeats import group_by
from tritonbench_attn.revisions.change import Change, Kind, worst_first

_LEVELS = {"pass": "notice", "fail": "error", "undecided": "error"}
_IN_A_MESSAGE = {"%": "%25", "\r": "%0D", "\n": "%0A"}
_IN_A_PROPERTY = _IN_A_MESSAGE | {":": "%3A", ",": "%2C"}


def render_annotations(overview: Overview) -> str:
    outcome = overview.outcome
    message = "\n".join(filter(None, [outcome.headline, outcome.next_step]))
    lines = [_command(_LEVELS[outcome.word], "tritonbench-attn", message)]
    lines += [*_of_causes(overview), *_of_slowdowns(overview)]
    return "".join(f"{line}\n" for line in lines)


def _of_causes(overview: Overview) -> Iterator[str]:
    for cause in overview.causes:
        row = cause.example
        facts = causes.facts(cause) | {"rerun": causes.rerun(cause) or ""}
        message = "\n".join(f"{label}: {text}" for label, text in facts.items() if text)
        level = "error" if row.is_failure else "warning"
        places = causes.line_of(row), overview.definitions.get(row.backend)
        yield _command(level, causes.title(cause), message, *places)


def _of_slowdowns(overview: Overview) -> Iterator[str]:
    changes = [change for against, _ in overview.compared for change in against.changes]
    changes += [change for step in overview.since_baselines for change in step.comparison.changes]
    slower = sorted((change for change in changes if change.kind is Kind.SLOWER), key=worst_first)
    for backend, own in group_by(slower, lambda change: change.row.backend).items():
        message = some(map(_slowdown, own), 5)
        if own[0].row.repro:
            message += f"\nrerun: {own[0].row.repro}"
        yield _command("error", f"{backend} is slower", message, overview.definitions.get(backend))


def _slowdown(change: Change) -> str:
    assert change.effect is not None
    size = f"{percent_change(change.effect.ratio)} ({interval_text(change.effect)})"
    return f"{size} on {change.row.mode} {change.row.case_id}"


def _command(level: str, title: str, message: str, *places: str | None) -> str:
    """Puts the annotation at the first of the places, each `file:line`, that is in the checkout."""
    properties = {}
    for place in places:
        if found := re.fullmatch(r"([^/<].*):(\d+)", place or ""):
            properties = {"file": found[1], "line": found[2]}
            break
    properties["title"] = title
    listed = ",".join(f"{key}={_escaped(text, _IN_A_PROPERTY)}" for key, text in properties.items())
    return f"::{level} {listed}::{_escaped(message, _IN_A_MESSAGE)}"


def _escaped(text: str, escapes: dict[str, str]) -> str:
    return printable(text).translate(str.maketrans(escapes))
