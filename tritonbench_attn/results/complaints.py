"""What the rows of `run` or `check` amount to: complaints, each with its exit code."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from tritonbench_attn.errors import ExitCode, NoCudaError
from tritonbench_attn.results.intervals import inverse, is_slower
from tritonbench_attn.results.records import Coverage
from tritonbench_attn.results.row import BROKEN, Row

Complaint = tuple[ExitCode, str]


def exit_code(complaints: Sequence[Complaint]) -> ExitCode:
    """A failed verdict wins over something that could not run."""
    return min((code for code, _ in complaints), default=ExitCode.OK)


def run_complaints(rows: Sequence[Row], required: Collection[str]) -> Iterator[Complaint]:
    if wrong := _backends([row for row in rows if row.verdict == "fail"]):
        yield ExitCode.VERDICT_FAILED, f"failed accuracy: {wrong}"
    if broken := _backends([row for row in rows if row.status in BROKEN]):
        yield ExitCode.COULD_NOT_RUN, f"could not run: {broken}"
    attempted = {row.backend for row in rows if row.status != "skipped"}
    if idle := sorted(set(required) - attempted):
        yield ExitCode.COULD_NOT_RUN, f"asked for, but ran no case: {', '.join(idle)}"
    elif not broken and not any(row.status == "ok" for row in rows):
        yield ExitCode.COULD_NOT_RUN, "nothing ran"


def slowdowns(rows: Sequence[Row], baseline: str, max_percent: float) -> Iterator[Complaint]:
    """Slower beyond doubt means that in every repeat the whole interval is past the limit."""
    groups: dict[tuple[str, ...], list[Row]] = defaultdict(list)
    for row in rows:
        if row.backend != baseline and row.status in ("ok", "oom") and row.verdict != "fail":
            groups[row.op, row.case_id, row.mode, row.backend].append(row)
    if not groups:
        yield ExitCode.COULD_NOT_RUN, f"--max-slowdown had nothing to compare with {baseline}"
    unjudged = []
    for (_, case_id, mode, backend), repeats in groups.items():
        slowdown = [end for row in repeats for end in inverse(row.speedup_ci or ())]
        if not slowdown:
            unjudged += repeats
        elif is_slower(slowdown, 1 + max_percent / 100):
            at_least = 100 * (min(slowdown) - 1)
            yield (
                ExitCode.VERDICT_FAILED,
                f"{backend} is at least {at_least:.1f}% slower than {baseline} on {case_id} "
                f"({mode}); --max-slowdown is {max_percent:g}%",
            )
    if unjudged:
        names = _backends(unjudged)
        yield ExitCode.COULD_NOT_RUN, f"--max-slowdown has no paired timing in some case of {names}"


def is_rejected(row: Row, *, strict: bool) -> bool:
    return (row.verdict == "fail" and not row.waiver) or (strict and row.verdict == "imprecise")


def check_complaints(
    rows: Sequence[Row], coverage: Sequence[Coverage], *, strict: bool
) -> Iterator[Complaint]:
    rejected = [row for row in rows if is_rejected(row, strict=strict)]
    for name in dict.fromkeys(row.backend for row in rejected):
        probes = dict.fromkeys(row.probe or "" for row in rejected if row.backend == name)
        yield ExitCode.VERDICT_FAILED, f"{name} did not pass: {', '.join(probes)}"
    for name in dict.fromkeys(r.backend for r in rows if r.status in BROKEN and not r.verdict):
        yield ExitCode.COULD_NOT_RUN, f"{name} could not run all that was asked of it"
    stuck = {row.backend: row.reason or "" for row in rows if row.needs_gpu}
    for name, reason in stuck.items():
        why = "only a real GPU can" if NoCudaError.REASON not in reason else "it asks for CUDA"
        yield ExitCode.COULD_NOT_RUN, f"could not check all of {name}: {why}"
    failed = {row.backend for row in rejected} | set(stuck)
    for each in coverage:
        if each["shortfall"] and each["required"] and each["backend"] not in failed:
            yield ExitCode.COULD_NOT_RUN, each["shortfall"]
    if all(each["shortfall"] and not each["required"] for each in coverage):
        yield ExitCode.COULD_NOT_RUN, "no backend was checked enough to pass"


def _backends(rows: Sequence[Row]) -> str:
    return ", ".join(dict.fromkeys(row.backend for row in rows))
