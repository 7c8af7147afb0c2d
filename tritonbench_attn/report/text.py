"""Wording and number formats that every report shares."""

import math
import shlex
import textwrap
from collections.abc import Iterable, Iterator

from tritonbench_attn.phrases import count, printable, some
from tritonbench_attn.results.outcome import Outcome
from tritonbench_attn.results.records import Coverage, Environment, SinceRevision
from tritonbench_attn.results.repeats import group_by, probe_of
from tritonbench_attn.results.row import Row
from tritonbench_attn.results.runs import versions_of

WIDTH = 100
CPU_NOTICE = "These are CPU timings: they say nothing about speed on a GPU."
VIRTUAL_NOTICE = "This is a virtual GPU: a CPU did its arithmetic, so it has verdicts and no times."


def one_line(text: object) -> str:
    return printable(" ".join(str(text).split()))


def wrap(text: str, indent: int = 0, hang: int = 2) -> str:
    return textwrap.fill(
        one_line(text),
        WIDTH,
        initial_indent=" " * indent,
        subsequent_indent=" " * (indent + hang),
        break_long_words=False,
        break_on_hyphens=False,
    )


def number(value: float, digits: int = 3) -> str:
    """Formats at least `digits` significant digits, with an exponent only at the extremes."""
    if value == 0:
        return "0"
    if not 1e-5 <= abs(value) < 1e7:
        return f"{value:.{digits}g}"
    return f"{value:.{max(0, digits - 1 - math.floor(math.log10(abs(value))))}f}"


def milliseconds(value: float) -> str:
    """Formats a time, with the same digits in every report."""
    return number(value, 4)


def budget_share(used: float) -> str:
    """Formats the share of an error budget that was used. It is empty if nothing was judged."""
    if not used:
        return ""
    return f"{used:.2f}" if used < 100 else "100+"


def percent_change(ratio: float) -> str:
    return f"{ratio - 1:+.1%}" if ratio < 11 else f"{ratio:.3g}x"


def is_cpu(environment: Environment) -> bool:
    return str(environment.get("device_type") or environment.get("device")).startswith("cpu")


def hardware(environment: Environment) -> str:
    """Returns the device's name, which for a CPU says that it is one."""
    name = environment.get("device_name")
    if not is_cpu(environment):
        return one_line(name or environment.get("device") or "unknown device")
    threads = environment.get("cpu_threads")
    parts = [name, count(threads, "thread") if isinstance(threads, int) else None]
    return one_line(f"CPU ({', '.join(filter(None, parts))})" if any(parts) else "CPU")


def libraries(environment: Environment) -> list[str]:
    versions = versions_of(environment)
    return [f"{name} {versions[name]}" for name in ("torch", "triton") if name in versions]


def notices(environment: Environment, *, timed: bool) -> list[str]:
    """Returns the sentences that keep these results from being taken for a GPU's."""
    if environment.get("virtual"):
        return [VIRTUAL_NOTICE]
    return [CPU_NOTICE] if timed and is_cpu(environment) else []


def banner(environment: Environment, *, timed: bool = True) -> list[str]:
    lines = [*notices(environment, timed=timed), device_line(environment)]
    return [*lines, defaults_line(environment)] if "defaults" in environment else lines


def device_line(environment: Environment) -> str:
    return one_line(f"Device: {', '.join([hardware(environment), *libraries(environment)])}")


def defaults_line(environment: Environment) -> str:
    used = environment["defaults"]
    return one_line(f"Defaults from {used['file']}: {shlex.join(used['flags'])}")


def opening(outcome: Outcome) -> str:
    """Returns the lines with which every report in a terminal starts."""
    lines = [one_line(outcome.headline)]
    if outcome.next_step:
        lines.append(wrap(f"Next: {outcome.next_step}"))
    return "\n".join(lines + [wrap(f"Also: {each.text}") for each in outcome.others])


def extent(coverage: Coverage) -> str:
    """Says how much a gate checked of one backend."""
    checked, backward = coverage["checked"], coverage["backward_checked"]
    escapes = {"declined": coverage["declined"], "out of memory": coverage["out_of_memory"]}
    total = count(checked + sum(escapes.values()), "trial")
    missed = ", ".join(f"{amount} {word}" for word, amount in escapes.items() if amount)
    passes = "forward and backward" if backward else "forward only"
    if backward and coverage["backward_missed"]:
        passes = f"{backward} with a backward"
    return f"{checked} of {total} ({missed}), {passes}" if missed else f"{total}, {passes}"


def coverage_lines(coverage: Iterable[Coverage]) -> list[str]:
    lines = []
    for each in coverage:
        remarks = [extent(each), *never_ran(each), *exemptions(each)]
        if each["unclaimed"]:
            remarks.append(f"not claimed: {', '.join(each['unclaimed'])}")
        if "slip" in each:
            remarks.append(f"likely slip: {each['slip']}")
        lines += [f"{each['backend']}: {remark}" for remark in remarks]
    return list(dict.fromkeys(lines))


def never_ran(coverage: Coverage) -> Iterator[str]:
    """Names the lines of the kernel's own code that no trial reached, file by file."""
    for file, blocks in group_by(coverage.get("never_ran", ()), lambda each: each["file"]).items():
        spans = [
            str(each["first"])
            if each["first"] == each["last"]
            else f"{each['first']}-{each['last']}"
            for each in blocks
        ]
        yield f"never ran: {file}:{some(spans, 12)}"


def exemptions(coverage: Coverage) -> Iterator[str]:
    """Says what the gate was told to overlook."""
    if coverage.get("level") == "quick":
        yield "the quick level is not the merge gate: run `check` without --level before you merge"
    if since := coverage.get("against"):
        yield from _since_revision(since)
    if probes := coverage.get("skipped_probes"):
        yield f"left out by --skip-probe: {', '.join(probes)}"
    for use in coverage.get("waivers", ()):
        if use["failures"]:
            state = f"waived {count(use['failures'], 'failure')}"
        elif use["trials"]:
            state = f"STALE waiver, which no longer fires in its {count(use['trials'], 'trial')}"
        else:
            state = "UNUSED waiver, which matched no trial and so no longer fires here"
        yield f"{state} ({use['scope']}): {use['reason']}"


def _since_revision(since: SinceRevision) -> Iterator[str]:
    fixed = f"{since['fixed']} fixed"
    if since["fixed_probes"]:
        fixed += f" ({some(since['fixed_probes'], 6)})"
    known = f"{since['known']} known and so waived"
    yield f"failures against {since['revision']}: {since['new']} new, {known}, {fixed}"
    if since.get("is_unchanged"):
        yield f"all that it loads is the same as at {since['revision']}, so it was checked once"
    if dropped := since["no_longer_checked"]:
        yield f"it no longer takes {count(dropped, 'trial')} that it took at {since['revision']}"


def case_title(row: Row) -> str:
    label = f" ({row.case.label})" if row.case.label else ""
    return one_line(f"{row.op} {row.mode} {row.case_id}{label}")


def shape_words(row: Row) -> str:
    """Returns the text in which the page's filter looks for a shape."""
    return one_line(f"{row.case_id} {row.case.label or ''}")


def row_title(row: Row) -> str:
    probe = f", probe {probe_of(row)}" if row.probe else ""
    return one_line(f"{row.backend} on {case_title(row)}{probe}")


def state_of(row: Row) -> str:
    """Returns one word: the verdict if the row ran or is known to be wrong, or else its status."""
    if row.waived:
        return "waived"
    if row.status == "ok" or row.verdict == "fail":
        return row.verdict or "ok"
    return row.status


def cause(row: Row) -> str:
    """Says why the row is not a plain pass, in the words of whatever found it."""
    parts = (
        row.reason,
        row.summary,
        row.waived and f"waived: {row.waived}",
    )
    return "; ".join(dict.fromkeys(str(part) for part in parts if part))


def explanation(row: Row) -> str:
    """Returns the gate's account of a failure. It is laid out already, and must not be wrapped."""
    return textwrap.dedent(printable((row.accuracy or {}).get("explanation") or ""))
