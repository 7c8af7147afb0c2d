"""JUnit XML: a suite for each backend, a test for each row."""

from collections.abc import Sequence
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from tritonbench_attn.phrases import printable
from tritonbench_attn.problem import digest
from tritonbench_attn.report.dashboards import Entry, entries
from tritonbench_attn.report.text import (
    cause,
    coverage_lines,
    explanation,
    hardware,
    milliseconds,
    one_line,
    outcome,
)
from tritonbench_attn.results.repeats import group_by
from tritonbench_attn.results.runs import Revision

_COUNTED = {"failures": "failure", "errors": "error", "skipped": "skipped"}


def render_junit(revisions: Sequence[Revision], gaps: Sequence[str] = ()) -> str:
    root = Element("testsuites", name="tritonbench-attn")
    for backend, members in group_by(entries(revisions), lambda entry: entry.row.backend).items():
        suite = SubElement(root, "testsuite", name=one_line(backend))
        suite.extend(map(_test, members))
        own = (each for r in revisions for each in r.coverage if each["backend"] == backend)
        if lines := coverage_lines(own):
            SubElement(suite, "system-out").text = printable("\n".join(lines))
    if gaps:
        suite = SubElement(root, "testsuite", name="run")
        test = SubElement(suite, "testcase", classname="run", name="it is complete")
        _describe(SubElement(test, "error", type="incomplete"), "; ".join(gaps))
    for element in (root, *root):
        element.set("tests", str(len(element.findall(".//testcase"))))
        for attribute, tag in _COUNTED.items():
            if element is not root or tag != "skipped":  # the schema has no total of these
                element.set(attribute, str(len(element.findall(f".//{tag}"))))
    indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{tostring(root, encoding="unicode")}\n'


def _test(entry: Entry) -> Element:
    row = entry.row
    # GitLab merges tests whose names differ only in punctuation; the digest keeps them apart.
    name = f"{entry.name} [{digest(entry.name.encode())[:8]}]"
    test = Element("testcase", classname=one_line(f"{row.op}.{row.backend}"), name=name)
    if row.is_failure:
        more = (explanation(row), row.repro and f"rerun: {row.repro}")
        tag = "failure" if row.verdict == "fail" else "error"
        _describe(SubElement(test, tag, type=outcome(row)), cause(row) or outcome(row), *more)
    elif row.status != "ok" or row.waived:
        _describe(SubElement(test, "skipped"), f"{outcome(row)}: {cause(row)}")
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
