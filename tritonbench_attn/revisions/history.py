"""Many runs of one sweep, in order: the newest against a baseline, and each against the last."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from tritonbench_attn.progress import progress
from tritonbench_attn.results.reader import Run
from tritonbench_attn.results.records import Environment, code_changes, merged_code
from tritonbench_attn.results.repeats import Key, key_of
from tritonbench_attn.results.runs import conditions_of, revisions
from tritonbench_attn.revisions.change import Kind
from tritonbench_attn.revisions.compare import Comparison, compare


@dataclass(frozen=True, eq=False)
class Point:
    """One measurement of one version of the code: a run, or the shards and sweeps of one."""

    runs: list[Run]
    label: str = ""

    @property
    def environment(self) -> Environment:
        return self.runs[-1].environment

    @property
    def commit(self) -> str | None:
        return self.environment.get("git_commit")

    @property
    def started(self) -> str | None:
        return self.runs[-1].header.get("started")

    @property
    def is_gate(self) -> bool:
        return self.runs[-1].is_gate

    @cached_property
    def keys(self) -> frozenset[Key]:
        return frozenset(key_of(row) for run in self.runs for row in run.rows)

    def is_comparable(self, other: "Point") -> bool:
        has_same_conditions = conditions_of(self.runs[-1]) == conditions_of(other.runs[-1])
        is_same_kind = self.is_gate == other.is_gate
        return has_same_conditions and is_same_kind and not self.keys.isdisjoint(other.keys)

    def has_same_code(self, other: "Point") -> bool:
        ours, theirs = (merged_code(run.code for run in each.runs) for each in (self, other))
        is_clean = not (self.environment.get("git_dirty") or other.environment.get("git_dirty"))
        is_same_commit = self.commit is not None and self.commit == other.commit
        return is_clean and is_same_commit and not code_changes(ours, theirs)


@dataclass(frozen=True, eq=False)
class Step:
    before: Point
    after: Point
    comparison: Comparison


@dataclass(frozen=True)
class History:
    points: list[Point]  # oldest first
    baseline: Point | None  # None for gates, each of which has a verdict of its own
    threshold_pct: float
    relative_to: str | None

    @cached_property
    def since_baseline(self) -> Step | None:
        """What `compare BASELINE NEWEST` finds, unless the newest is the baseline."""
        if self.baseline is None or self.baseline is self.points[-1]:
            return None
        return self._step(self.baseline, self.points[-1])

    @cached_property
    def steps(self) -> list[Step]:
        steps = []
        with progress(len(self.points) - 1) as advance:
            for before, after in itertools.pairwise(self.points):
                steps.append(self._step(before, after))
                advance("comparing each run with the last")
        return steps

    def _step(self, before: Point, after: Point) -> Step:
        comparison = compare(
            before.runs,
            after.runs,
            threshold_pct=self.threshold_pct,
            relative_to=self.relative_to,
            allow_mismatch=True,
        )
        if self.baseline is None:  # a gate draws other trials for other code
            kept = [change for change in comparison.changes if change.kind is not Kind.MISSING]
            comparison = replace(comparison, changes=kept)
        return Step(before, after, comparison)


def histories(
    runs: Sequence[Run], baseline: Sequence[Run], threshold_pct: float, relative_to: str | None
) -> list[History]:
    """Returns the history of each sweep, with that of the newest run first.

    A sweep that cannot be compared with `baseline` is held to its own oldest run.
    """
    sweeps: list[list[Point]] = []
    for point in _points(runs):
        sweep = next((each for each in sweeps if each[-1].is_comparable(point)), [])
        sweeps = [[*sweep, point], *(each for each in sweeps if each is not sweep)]
    found = []
    for points in sweeps:
        start = None if points[-1].is_gate else 0
        given = Point(list(baseline))
        if baseline and given.is_comparable(points[-1]):
            start = next((n for n, point in enumerate(points) if _is_copy(point, given)), None)
            if start is None:
                points, start = [given, *points], 0
        points = list(_labelled(points))
        base = None if start is None else points[start]
        found.append(History(points, base, threshold_pct, relative_to))
    return found


def _points(runs: Sequence[Run]) -> list[Point]:
    """Joins the runs that complete one another. One that repeats a run starts a new point."""
    revision_of = {id(run): n for n, each in enumerate(revisions(runs)) for run in each.runs}
    latest: dict[tuple[int, bool], list[Run]] = {}
    groups = []
    for run in runs:
        if "against" in run.header or not run.rows:  # the former holds its own comparison
            continue
        kind = revision_of[id(run)], run.is_gate
        group = latest.get(kind)
        if group is None or any(_part(each) == _part(run) for each in group):
            group = latest[kind] = []
            groups.append(group)
        group.append(run)
    places = {id(run): place for place, run in enumerate(runs)}
    return [Point(group) for group in sorted(groups, key=lambda group: places[id(group[-1])])]


def _part(run: Run) -> object:
    return run.header.get("sweep"), run.header.get("shard")


def _is_copy(point: Point, other: Point) -> bool:
    ours, theirs = ([(run.header, run.rows) for run in each.runs] for each in (point, other))
    return ours == theirs


def _labelled(points: Sequence[Point]) -> Iterator[Point]:
    """Names each point by its commit, or else by its time or its file."""
    uses: Counter[str] = Counter()
    for point in points:
        when = (point.started or "")[:16].replace("T", " ")
        name = (point.commit or "")[:8] or when or point.runs[0].path.stem
        uses[name] += 1
        yield replace(point, label=name if uses[name] == 1 else f"{name} ({uses[name]})")
