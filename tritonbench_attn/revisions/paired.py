"""What became of each backend between its old self and now, timed in the same rounds."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from tritonbench_attn.errors import ExitCode
from tritonbench_attn.reasons import Stop
from tritonbench_attn.results.complaints import FIX_THE_CAUSE
from tritonbench_attn.results.outcome import Complaint, doubt, failure
from tritonbench_attn.results.reader import Run
from tritonbench_attn.results.repeats import group_by, key_of, merge
from tritonbench_attn.results.row import Row, severity
from tritonbench_attn.revisions.change import REGRESSIONS, Change, ChangeRule, Kind
from tritonbench_attn.revisions.estimates import measure, paired_effect

if TYPE_CHECKING:
    from tritonbench_attn.compiler.figures import Figures

_STALL = 1.5  # times the median: on a busy CPU, such a sample waited for another program
_IF_SLOWER = "Undo the slowdown in the cases marked slower, or allow it with --max-slowdown."
_IF_UNDECIDED = "Give it longer with --minutes, use a quieter machine, or raise --max-slowdown."


@dataclass(frozen=True)
class Against:
    label: str  # the revision, as the user named it
    commit: str
    threshold: float  # percent
    changes: Sequence[Change] = ()
    edited: Sequence[str] = ()  # the files and modules that differ, of those that were imported
    has_others: bool = False  # backends took part that have no old self
    compiled: Sequence["Figures"] = ()  # with --arch
    notes: Sequence[str] = ()
    is_unchanged: bool = False  # both sides load the same bytes, so there are no changes

    def complaints(self) -> Iterator[Complaint]:
        for kind, backend in dict.fromkeys((each.kind, each.row.backend) for each in self.changes):
            if kind in REGRESSIONS:
                since = "since" if kind is Kind.BROKEN else "than at"
                advice = _IF_SLOWER if kind is Kind.SLOWER else FIX_THE_CAUSE
                yield failure(f"{backend} is {kind} {since} {self.label}", advice)
            elif kind is Kind.UNDECIDED:
                yield doubt(f"{backend} is undecided in some case", _IF_UNDECIDED)
        for base in (change.base for change in self.changes if change.base):
            if base.stop is Stop.IMPORT_FAILED:
                text = f"at {self.label}: cannot import its code: {base.reason}"
                yield Complaint(ExitCode.BAD_INPUT, text, "Compare with a revision that works.")
                return
        compared = {c.row.backend for c in self.changes if c.base and c.base.status == "ok"}
        for backend in dict.fromkeys(change.row.backend for change in self.changes):
            if backend not in compared:
                text = f"{backend} ran no case at {self.label}, so nothing was compared"
                yield doubt(text, "Add a case that both sides take.")


def stored_against(run: Run) -> Against | None:
    """Makes again what `run --against` found, from its results file."""
    if "against" not in run.header:
        return None
    pairing, is_unchanged = run.header["against"], run.end.get("is_unchanged", False)
    olds, threshold = pairing["olds"], pairing["threshold"]
    timed = [row for row in run.rows if not row.probe]
    changes = [] if is_unchanged else changes_against(timed, olds, threshold)
    return Against(
        pairing["revision"],
        pairing["commit"],
        threshold,
        changes + [new_failure(row, None) for row in run.rows if row.probe],
        run.end.get("edited", []),
        has_others(timed, olds),
        notes=run.end.get("notes", ()),
        is_unchanged=is_unchanged,
    )


def has_others(rows: Sequence[Row], olds: Mapping[str, str]) -> bool:
    return bool({row.backend for row in rows} - {*olds, *olds.values()})


def new_failure(trial: Row, base: Row | None) -> Change:
    kind = Kind.LESS_ACCURATE if trial.status == "ok" else Kind.BROKEN
    return Change(kind, trial, base, detail="a new failure in the quick gate")


def changes_against(rows: Sequence[Row], olds: Mapping[str, str], threshold: float) -> list[Change]:
    """Returns a change for each case that either side of a backend in `olds` ran."""
    repeats = group_by(rows, key_of)
    pairs = [
        (repeats.get(key._replace(backend=olds[key.backend]), []), after)
        for key, after in repeats.items()
        if key.backend in olds
    ]
    pairs = [(b, a) for b, a in pairs if any(row.status != "skipped" for row in b + a)]
    rule = ChangeRule(1 + threshold / 100, None)
    return [_change(rule, before, after, len(pairs)) for before, after in pairs]


def _change(rule: ChangeRule, before: list[Row], after: list[Row], comparisons: int) -> Change:
    old = {row.repeat: row for row in before}
    timed = [(row, old[row.repeat]) for row in after if row.speedup and row.repeat in old]
    effect, shift = None, 0
    if before:
        was, now = merge(before), merge(after)
        shift = severity(now.verdict or "pass") - severity(was.verdict or "pass")
        if timed and was.latency_ms and now.has_valid_time:
            repeats = [measure(new, old, _STALL) for new, old in timed]
            effect = paired_effect(repeats, was.latency_ms, comparisons)
    change = rule.change(before, after, effect, shift)
    if change.kind in (Kind.SLOWER, Kind.FASTER) and len(timed) < 2:
        # Now and then a process is slow for all its life.
        return replace(change, kind=Kind.UNDECIDED)
    if change.kind is Kind.UNDECIDED and not effect:
        if any(row.interpreted for row in before + after):
            return replace(change, kind=Kind.SAME, detail="")
        return replace(change, detail="the two did not fit side by side")
    return change


def is_same_answer(change: Change) -> bool | None:
    """Whether both sides gave the same bits. Returns None if either has no answer, or is random."""
    if change.base is None or None in (change.base.answer_digest, change.row.answer_digest):
        return None
    return change.base.answer_digest == change.row.answer_digest
