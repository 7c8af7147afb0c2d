"""What became of each backend between its old self and now, timed in the same rounds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from tritonbench_attn.results.repeats import group_by, key_of, merge
from tritonbench_attn.results.row import Row, severity
from tritonbench_attn.revisions.change import Change, ChangeRule, Kind
from tritonbench_attn.revisions.estimates import measure, paired_effect

if TYPE_CHECKING:
    from tritonbench_attn.compiler.figures import Figures

_STALL = 1.5  # times the median: on a busy CPU, such a sample waited for another program


@dataclass(frozen=True)
class Against:
    label: str  # the revision, as the user named it
    commit: str
    threshold: float  # percent
    changes: list[Change]
    edited: list[str]  # the files and modules that differ, of those that were imported
    has_others: bool  # backends took part that have no old self
    compiled: Sequence["Figures"] = ()  # with --arch
    notes: Sequence[str] = ()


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
