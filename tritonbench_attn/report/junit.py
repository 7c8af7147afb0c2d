"""JUnit XML: a suite for each backend, a test for each row."""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from tritonbench_attn.phrases import printable
from tritonbench_attn.problem import digest
from tritonbench_attn.report.dashboards import Entry, entries
from tritonbench_attn.report.overview import Overview
from tritonbench_attn.report.text import (
    cause,
    coverage_lines,
    explanation,
    hardware,
    milliseconds,
    one_line,
    state_of,
)
from tritonbench_attn.results.outcome import Outcome
from tritonbench_attn.results.repeats import group_by
from tritonbench_attn.results.runs import gaps

_COUNTED = {"failures": "failure", "errors": "error", "skipped": "skipped"}


def render_junit(overview: Overview) -> str:
    revisions, outcome = overview.revisions, overview.outcome
    root = Element("testsuites", name="tritonbench-attn")
    olds = {name for run in overview.runs for name in run.old_selves}
    todays = (entry for entry in entries(revisions) if entry.row.backend not in olds)
    for backend, members in group_by(todays, lambda entry: entry.row.backend).items():
        suite = SubElement(root, "testsuite", name=one_line(backend))
        SubElement(SubElement(suite, "properties"), "property", _headline(outcome))
        suite.extend(map(_test, members))
        own = (each for r in revisions for each in r.coverage if each["backend"] == backend)
        if lines := coverage_lines(own):
            SubElement(suite, "system-out").text = printable("\n".join(lines))
    # A slowdown or an unfinished run is no row's failure, and a test view must not be green.
    shows_it = root.find(".//failure" if outcome.word == "fail" else ".//error") is not None
    if incomplete := gaps(overview.relevant_runs):
        root.insert(0, _whole_run("it is complete", "error", "incomplete", "; ".join(incomplete)))
        shows_it |= outcome.word == "undecided"
    if outcome.complaints and not shows_it:
        tag = "failure" if outcome.word == "fail" else "error"
        root.insert(0, _whole_run("it passes", tag, outcome.word, outcome.headline))
    for element in (root, *root):
        element.set("tests", str(len(element.findall(".//testcase"))))
        for attribute, tag in _COUNTED.items():
            if element is not root or tag != "skipped":  # the schema has no total of these
                element.set(attribute, str(len(element.findall(f".//{tag}"))))
    indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{tostring(root, encoding="unicode")}\n'


def _headline(outcome: Outcome) -> dict[str, str]:
    return {"name": "outcome", "value": one_line(outcome.headline)}


def _whole_run(name: str, tag: str, kind: str, message: str) -> Element:
    suite = Element("testsuite", name="run")
    test = SubElement(suite, "testcase", classname="run", name=name)
    _describe(SubElement(test, tag, type=kind), message)
    return suite


def _test(entry: Entry) -> Element:
    row = entry.row
    # GitLab merges tests whose names differ only in punctuation; the digest keeps them apart.
    name = f"{entry.name} [{digest(entry.name.encode())[:8]}]"
    test = Element("testcase", classname=one_line(f"{row.op}.{row.backend}"), name=name)
    if row.is_failure:
        more = (explanation(row), row.repro and f"rerun: {row.repro}")
        tag = "failure" if row.verdict == "fail" else "error"
        _describe(SubElement(test, tag, type=state_of(row)), cause(row) or state_of(row), *more)
    elif row.status != "ok" or row.waived:
        _describe(SubElement(test, "skipped"), f"{state_of(row)}: {cause(row)}")
    else:
        lines = [f"accuracy: {row.verdict or 'not checked'}", cause(row), *(row.warnings or ())]
        if row.latency_ms is not None:
            test.set("time", f"{row.latency_ms / 1e3:.9f}")
            lines.append(
                f"latency: {milliseconds(row.latency_ms)} ms on {hardware(entry.environment)}"
            )
        SubElement(test, "system-out").text = printable("\n".join(filter(None, lines)))
    return test


def _describe(element: Element, message: str, *more: str | None) -> None:
    """Sets both the attribute and the text, as each viewer shows only one of them."""
    element.set("message", one_line(message))
    element.text = printable("\n\n".join(filter(None, [message, *more])))
