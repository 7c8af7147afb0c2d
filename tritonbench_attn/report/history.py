"""Each revision against the one before it, judged as `compare` would."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tritonbench_attn.errors import ExitCode
from tritonbench_attn.report.text import one_line, percent_change
from tritonbench_attn.results.reader import Run
from tritonbench_attn.results.repeats import group_by, key_of
from tritonbench_attn.results.runs import Revision, revisions
from tritonbench_attn.revisions.change import REGRESSIONS, Change, Kind
from tritonbench_attn.revisions.compare import Comparison, compare
from tritonbench_attn.revisions.estimates import mean_effect


@dataclass(frozen=True)
class HistoryStep:
    label: str
    revision: Revision
    against: str | None = None  # the label of the step that it was compared with
    comparison: Comparison | None = None


def steps(runs: Sequence[Run], threshold_pct: float, relative_to: str | None) -> list[HistoryStep]:
    """Returns one device's history, oldest first, or [] if nothing was measured twice."""
    parts = [part for revision in revisions(runs) for part in _separate_runs(revision)]
    found: list[HistoryStep] = []
    uses: Counter[str] = Counter()
    for point in parts:
        name = _name(point)
        uses[name] += 1
        label = name if uses[name] == 1 else f"{name} ({uses[name]})"
        if earlier := _last_of_same_sweep(found, point):
            comparison = compare(
                earlier.revision.runs,
                point.runs,
                threshold_pct=threshold_pct,
                relative_to=relative_to,
                allow_mismatch=True,
            )
            found.append(HistoryStep(label, point, earlier.label, comparison))
        else:
            found.append(HistoryStep(label, point))
    return found if any(step.comparison for step in found) else []


def _last_of_same_sweep(earlier: Sequence[HistoryStep], point: Revision) -> HistoryStep | None:
    """Finds the latest step that shares a row with this one. A folder can mix sweeps."""
    keys = {key_of(row) for row in point.rows if row.status != "skipped"}
    shared = (s for s in reversed(earlier) if not keys.isdisjoint(map(key_of, s.revision.rows)))
    return next(shared, None)


def _separate_runs(revision: Revision) -> list[Revision]:
    """Splits a revision into its runs if it has no commit to tell its code by, nor shards."""
    if revision.commit or any(run.header.get("shard") for run in revision.runs):
        return [revision]
    return [Revision([run]) for run in revision.runs]


def _name(revision: Revision) -> str:
    if revision.commit:
        return one_line(revision.commit[:8])
    return one_line((revision.started or "")[:16].replace("T", " ") or revision.runs[0].path.stem)


def regressions(step: HistoryStep) -> list[Change]:
    return step.comparison.regressions if step.comparison else []


def latest(history: Sequence[HistoryStep]) -> list[HistoryStep]:
    """Returns the last comparison of each sweep."""
    superseded = {step.against for step in history}
    return [step for step in history if step.comparison and step.label not in superseded]


def findings(step: HistoryStep) -> list[Change]:
    """Returns what keeps a step from passing: its regressions, or else the changes in doubt."""
    if step.comparison is None or step.comparison.exit_code is ExitCode.OK:
        return []
    return regressions(step) or step.comparison.of_kind(Kind.UNCHECKED, Kind.UNDECIDED)


def trends(history: Sequence[HistoryStep]) -> dict[tuple[str, str], list[dict[str, Any]]]:
    """Returns the points of each op and mode's chart: a backend's time as a share of its first.

    Each step multiplies by the geometric mean over the cases that both of its ends have, so
    adding or dropping a case does not move the line.
    """
    indexes: dict[tuple[str, str, str], float] = {}
    plots: dict[tuple[str, str], list[dict[str, Any]]] = {}
    for number, step in enumerate(history):
        changes = step.comparison.changes if step.comparison else []
        lines = group_by(changes, lambda c: (c.row.op, c.row.mode, c.row.backend))
        timed = {(r.op, r.mode, r.backend): None for r in step.revision.rows if r.has_valid_time}
        broken = {(c.row.op, c.row.mode, c.row.backend): None for c in regressions(step)}
        for line in timed | {line: None for line in broken if line in indexes}:
            effects = [change.effect for change in lines.get(line, ()) if change.effect]
            ratio = mean_effect(effects).ratio if effects else None
            indexes[line] = indexes.get(line, 1.0) * (ratio or 1.0)
            count = sum(c.kind in REGRESSIONS for c in lines[line]) if line in broken else 0
            point = {
                "backend": one_line(line[2]),
                "step": number,
                "revision": step.label,
                "started": one_line(step.revision.started or "unknown"),
                "index": indexes[line],
                "change": percent_change(ratio) if ratio else "not compared",
                "regressions": count,
            }
            plots.setdefault(line[:2], []).append(point)
    return plots
