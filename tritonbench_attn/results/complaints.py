"""What the rows of `run` or `check` amount to: complaints, each with its exit code."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from tritonbench_attn.launches.configs import matches
from tritonbench_attn.phrases import count, some
from tritonbench_attn.reasons import Stop
from tritonbench_attn.results.intervals import inverse, is_slower
from tritonbench_attn.results.outcome import Complaint, doubt, failure
from tritonbench_attn.results.records import Coverage
from tritonbench_attn.results.row import BROKEN, Row

FIX_THE_CAUSE = "Fix the first cause, and test the fix with its rerun command."
READ_THE_SKIPS = "Read why it was skipped, and change the cases or the kernel's declaration."


def run_complaints(rows: Sequence[Row], required: Collection[str] = ()) -> Iterator[Complaint]:
    if wrong := _backends([row for row in rows if row.verdict == "fail"]):
        yield failure(f"failed accuracy: {wrong}", FIX_THE_CAUSE)
    if broken := _backends([row for row in rows if row.status in BROKEN]):
        yield doubt(f"could not run: {broken}", FIX_THE_CAUSE)
    attempted = {row.backend for row in rows if row.status != "skipped"}
    if idle := sorted(set(required) - attempted):
        yield doubt(f"asked for, but ran no case: {', '.join(idle)}", READ_THE_SKIPS)
    elif not broken and not any(row.status == "ok" for row in rows):
        yield doubt("nothing ran", READ_THE_SKIPS)


def slowdowns(rows: Sequence[Row], baseline: str, max_percent: float) -> Iterator[Complaint]:
    """Yields the backends whose whole interval is past the limit, in every repeat."""
    groups: dict[tuple[str, ...], list[Row]] = defaultdict(list)
    for row in rows:
        if row.backend != baseline and row.status in ("ok", "oom") and row.verdict != "fail":
            groups[row.op, row.case_id, row.mode, row.backend].append(row)
    needs_times = "Run it where both backends can be timed, on cases that both take."
    if not groups:
        yield doubt(f"--max-slowdown had nothing to compare with {baseline}", needs_times)
    unjudged = []
    for (_, case_id, mode, backend), repeats in groups.items():
        slowdown = [end for row in repeats for end in inverse(row.speedup_ci or ())]
        if not slowdown:
            unjudged += repeats
        elif is_slower(slowdown, 1 + max_percent / 100):
            at_least = 100 * (min(slowdown) - 1)
            yield failure(
                f"{backend} is at least {at_least:.1f}% slower than {baseline} on {case_id} "
                f"({mode}); --max-slowdown is {max_percent:g}%",
                "Add --profile to see where the time goes, or raise --max-slowdown.",
            )
    if unjudged:
        names = _backends(unjudged)
        yield doubt(f"--max-slowdown has no paired timing in some case of {names}", needs_times)


def is_rejected(row: Row, *, strict: bool) -> bool:
    return not row.waived and (row.verdict == "fail" or (strict and row.verdict == "imprecise"))


def check_complaints(rows: Sequence[Row], coverage: Sequence[Coverage]) -> Iterator[Complaint]:
    strict = {each["backend"] for each in coverage if each.get("is_strict")}
    rejected = [row for row in rows if is_rejected(row, strict=row.backend in strict)]
    for name in dict.fromkeys(row.backend for row in rejected):
        probes = [row.probe or "" for row in rejected if row.backend == name]
        text = f"{name} did not pass: {count(len(probes), 'failure')}, in {some(probes)}"
        can_rerun = any(row.repro for row in rejected if row.backend == name)
        yield failure(text, FIX_THE_CAUSE if can_rerun else "Fix the first cause, and check again.")
    for name in dict.fromkeys(r.backend for r in rows if r.status in BROKEN and not r.verdict):
        yield doubt(f"{name} could not run all that was asked of it", FIX_THE_CAUSE)
    stuck = {row.backend: row.stop for row in rows if row.needs_gpu}
    for name, stop in stuck.items():
        why, advice = "only a real GPU can", "Check it on a machine with a GPU."
        if stop is Stop.ASKS_FOR_CUDA:
            why, advice = "it asks for CUDA", "Add --arch sm_90 for a virtual GPU."
        yield doubt(f"could not check all of {name}: {why}", advice)
    failed = {row.backend for row in rejected} | set(stuck)
    check_more = "The report says why trials did not run. Mend that, and check again."
    for each in coverage:
        shortfall = each.get("shortfall")
        if shortfall and each["required"] and each["backend"] not in failed:
            yield doubt(shortfall, check_more)
    if coverage and all(each.get("shortfall") and not each["required"] for each in coverage):
        yield doubt("no backend was checked enough to pass", check_more)


def _backends(rows: Sequence[Row]) -> str:
    return ", ".join(dict.fromkeys(row.backend for row in rows))


def unmatched(configs: Sequence[str], rows: Sequence[Row]) -> str | None:
    """Says if no autotuner took one of the --config. It may be misspelt, or not suit the cases."""
    taken = {name for row in rows for name in (*row.autotuned, *row.same_configs)}
    for wanted in configs:
        if not any(matches(wanted, name) for name in taken):
            return f"no autotuner took --config {wanted}"
    return None
