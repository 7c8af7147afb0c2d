"""What the rows of `run` or `check` amount to: complaints, each with its exit code."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from tritonbench_attn.errors import Complaint, ExitCode
from tritonbench_attn.launches.configs import matches
from tritonbench_attn.reasons import Stop
from tritonbench_attn.results.intervals import inverse, is_slower
from tritonbench_attn.results.records import Coverage
from tritonbench_attn.results.row import BROKEN, Row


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
    """Yields the backends whose whole interval is past the limit, in every repeat."""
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
    return not row.waived and (row.verdict == "fail" or (strict and row.verdict == "imprecise"))


def check_complaints(
    rows: Sequence[Row], coverage: Sequence[Coverage], *, strict: bool
) -> Iterator[Complaint]:
    rejected = [row for row in rows if is_rejected(row, strict=strict)]
    for name in dict.fromkeys(row.backend for row in rejected):
        probes = dict.fromkeys(row.probe or "" for row in rejected if row.backend == name)
        yield ExitCode.VERDICT_FAILED, f"{name} did not pass: {', '.join(probes)}"
    for name in dict.fromkeys(r.backend for r in rows if r.status in BROKEN and not r.verdict):
        yield ExitCode.COULD_NOT_RUN, f"{name} could not run all that was asked of it"
    stuck = {row.backend: row.stop for row in rows if row.needs_gpu}
    for name, stop in stuck.items():
        why = "it asks for CUDA" if stop is Stop.ASKS_FOR_CUDA else "only a real GPU can"
        yield ExitCode.COULD_NOT_RUN, f"could not check all of {name}: {why}"
    failed = {row.backend for row in rejected} | set(stuck)
    for each in coverage:
        shortfall = each.get("shortfall")
        if shortfall and each["required"] and each["backend"] not in failed:
            yield ExitCode.COULD_NOT_RUN, shortfall
    if all(each.get("shortfall") and not each["required"] for each in coverage):
        yield ExitCode.COULD_NOT_RUN, "no backend was checked enough to pass"


def _backends(rows: Sequence[Row]) -> str:
    return ", ".join(dict.fromkeys(row.backend for row in rows))


def unmatched(configs: Sequence[str], rows: Sequence[Row]) -> str | None:
    """Says if no autotuner took one of the --config. It may be misspelt, or not suit the cases."""
    taken = {name for row in rows for name in (*row.autotuned, *row.same_configs)}
    for wanted in configs:
        if not any(matches(wanted, name) for name in taken):
            return f"no autotuner took --config {wanted}"
    return None
