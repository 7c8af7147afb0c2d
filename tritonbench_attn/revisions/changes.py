"""What became of each backend between its old self and now, timed in the same rounds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from tritonbench_attn.results.repeats import group_by, key_of, merge
from tritonbench_attn.results.row import Row, severity
from tritonbench_attn.revisions.compare import Change, Judge, Kind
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
    """One for each case of each backend in `olds` that either side ran, in the rows' order."""
    repeats = group_by(rows, key_of)
    pairs = [
        (repeats.get(key._replace(backend=olds[key.backend]), []), after)
        for key, after in repeats.items()
        if key.backend in olds
    ]
    pairs = [(b, a) for b, a in pairs if any(row.status != "skipped" for row in b + a)]
    judge = Judge(1 + threshold / 100, None)
    return [_change(judge, before, after, len(pairs)) for before, after in pairs]


def _change(judge: Judge, before: list[Row], after: list[Row], comparisons: int) -> Change:
    old = {row.repeat: row for row in before}
    timed = [(row, old[row.repeat]) for row in after if row.speedup and row.repeat in old]
    effect, shift = None, 0
    if before:
        was, now = merge(before), merge(after)
        shift = severity(now.verdict or "pass") - severity(was.verdict or "pass")
        if timed and was.latency_ms and now.has_valid_time:
            repeats = [measure(new, old, _STALL) for new, old in timed]
            effect = paired_effect(repeats, was.latency_ms, comparisons)
    change = judge.change(before, after, effect, shift)
    if change.kind in (Kind.SLOWER, Kind.FASTER) and len(timed) < 2:
        # Now and then a process is slow for all its life.
        return replace(change, kind=Kind.UNDECIDED)
    if change.kind is Kind.UNDECIDED and not effect:
        if any((row.details or {}).get("interpreted") for row in before + after):
            return replace(change, kind=Kind.SAME, detail="")
        return replace(change, detail="the two did not fit side by side")
    return change


def same_bits(change: Change) -> bool | None:
    """Of the two sides' answers. None if either has none, or is random."""
    rows = (change.row, change.base or change.row)
    digests = {(row.details or {}).get("answer_digest") for row in rows}
    return None if None in digests or not change.base else len(digests) == 1
