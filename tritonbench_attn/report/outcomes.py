"""The outcome of each command. Each says no more than was shown, even of a pass."""

from collections import Counter
from collections.abc import Sequence

from tritonbench_attn.phrases import count, some
from tritonbench_attn.report.change_table import NOT_TIMED, result_of
from tritonbench_attn.report.text import state_of
from tritonbench_attn.results.complaints import check_complaints
from tritonbench_attn.results.outcome import Complaint, Outcome
from tritonbench_attn.results.records import Coverage
from tritonbench_attn.results.repeats import combine
from tritonbench_attn.results.row import Row
from tritonbench_attn.revisions.change import Kind
from tritonbench_attn.revisions.compare import Comparison
from tritonbench_attn.revisions.paired import Against

_WORTH_A_MENTION = {"imprecise": "imprecise", "waived": "waived", "oom": "out of memory"}


def outcome_of_check(
    rows: Sequence[Row], coverage: Sequence[Coverage], more: Sequence[Complaint] = ()
) -> Outcome:
    enough = [each for each in coverage if not each.get("shortfall")]
    trials = count(sum(each["checked"] for each in enough), "trial")
    claim = f"no wrong answer in {count(len(rows), 'row')}"  # of a file that has no coverage
    if enough:
        new = "new " if any("against" in each for each in enough) else ""
        claim = f"no {new}failure in {trials} of {some(each['backend'] for each in enough)}"
    claim += _exceptions(rows)
    if any(each.get("level") == "quick" for each in enough):
        claim += ", at the quick level, which is not the merge gate"
    elif any(each.get("has_every_probe") is False for each in enough):
        claim += ", with only the probes or cases that were named"
    return Outcome([*check_complaints(rows, coverage), *more], claim)


def outcome_of_run(
    rows: Sequence[Row], complaints: Sequence[Complaint], against: Against | None = None
) -> Outcome:
    if against and against.is_unchanged:
        claim = f"all that the kernel loads is the same as at {against.label}, so it was not timed"
    elif against and any(change.effect for change in against.changes):
        claim = f"nothing is slower or less accurate than at {against.label}"
    elif against:
        claim = f"nothing is less accurate than at {against.label}; speed was not judged"
    else:
        claim = _claim_of_rows(combine(rows))
    return Outcome(complaints, claim)


def _claim_of_rows(rows: Sequence[Row]) -> str:
    checked = sum(row.verdict is not None for row in rows)
    if not checked:
        ran = sum(row.status == "ok" for row in rows)
        return f"{count(ran, 'row')} ran, and accuracy was not checked"
    return f"no wrong answer in {count(checked, 'row')}{_exceptions(rows)}"


def _exceptions(rows: Sequence[Row]) -> str:
    tally = Counter(map(state_of, rows))
    found = [f"{tally[state]} {word}" for state, word in _WORTH_A_MENTION.items() if tally[state]]
    return f" ({', '.join(found)})" if found else ""


def outcome_of_comparison(comparison: Comparison) -> Outcome:
    cleared, undecided = len(comparison.cleared), len(comparison.undecided)
    if not cleared:
        claim = "no regression in accuracy; speed was not judged"
    elif undecided:
        claim = f"no regression in {cleared} of {cleared + undecided} timed rows"
    else:
        claim = "no regression found"
    results = Counter(map(result_of, comparison.changes))
    words = (Kind.FAILING, Kind.UNDECIDED, NOT_TIMED)
    if left_out := ", ".join(f"{results[word]} {word}" for word in words if results[word]):
        claim += f" ({left_out})"
    complaint = comparison.complaint
    return Outcome([complaint] if complaint else [], claim)
