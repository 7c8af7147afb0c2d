"""The regression gate: what became of each row between two sets of runs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tritonbench_attn.errors import ExitCode, UsageError
from tritonbench_attn.phrases import count
from tritonbench_attn.results.complaints import FIX_THE_CAUSE
from tritonbench_attn.results.outcome import Complaint, doubt, failure
from tritonbench_attn.results.reader import Run
from tritonbench_attn.results.records import code_changes, merged_code
from tritonbench_attn.results.repeats import Key, group_by, key_of
from tritonbench_attn.results.row import Row, severity
from tritonbench_attn.results.runs import device_of, gaps, newest_code, versions_of
from tritonbench_attn.revisions.change import (
    REGRESSIONS,
    Change,
    ChangeRule,
    Kind,
    is_unchecked,
    worst_first,
)
from tritonbench_attn.revisions.estimates import Measurement, Pair, effects, measure

_MOST_CODE_CHANGES = 4
_REDUCE_THE_NOISE = (
    "Add --relative-to BACKEND, measure with `run --repeats 3`, or raise --threshold."
)


@dataclass(frozen=True)
class Comparison:
    changes: list[Change]  # worst first
    threshold_pct: float
    relative_to: str | None
    environment_changes: list[str]
    notes: list[str]
    common_rows: int
    incomplete: list[str]  # BASE, NEW, both or neither
    strict: bool

    def of_kind(self, *kinds: Kind) -> list[Change]:
        return [change for change in self.changes if change.kind in kinds]

    @property
    def regressions(self) -> list[Change]:
        return self.of_kind(*REGRESSIONS)

    @property
    def undecided(self) -> list[Change]:
        return self.of_kind(Kind.UNDECIDED)

    @property
    def suspects(self) -> list[Change]:
        """The undecided rows whose estimate is past the threshold."""
        limit = 1 + self.threshold_pct / 100
        return [change for change in self.undecided if change.seems_slower(limit)]

    @property
    def cleared(self) -> list[Change]:
        """The rows that both sides timed, and that are no slower beyond doubt."""
        return [c for c in self.of_kind(Kind.SAME, Kind.FASTER, Kind.FIXED) if c.effect]

    @property
    def complaint(self) -> Complaint | None:
        """The weightiest thing that keeps it from passing."""
        if not self.common_rows:
            return doubt("BASE and NEW have no rows in common", "Run the same sweep on both sides.")
        if self.regressions:
            advice = "Rerun the worst row, and find the commit with `bisect` if it is not known."
            return failure(count(len(self.regressions), "regression"), advice)
        if self.strict and (failing := self.of_kind(Kind.FAILING)):
            return failure(f"{count(len(failing), 'row')} failing", FIX_THE_CAUSE)
        if self.incomplete:
            verb = "is" if len(self.incomplete) == 1 else "are"
            advice = "Finish it with `run --resume`, or run it again."
            return doubt(f"{' and '.join(self.incomplete)} {verb} incomplete", advice)
        if unchecked := self.of_kind(Kind.UNCHECKED):
            text = f"accuracy is unchecked in {count(len(unchecked), 'row')}"
            return doubt(text, "Measure both sides without --no-check.")
        if self.suspects:
            rows = count(len(self.suspects), "row")
            text = f"{rows} may be slower, by an estimate of over {self.threshold_pct:g}%"
            return doubt(text, _REDUCE_THE_NOISE)
        undecided, cleared = len(self.undecided), len(self.cleared)
        if undecided > (0 if self.strict else cleared):
            rows = count(undecided + cleared, "timed row")
            return doubt(f"{undecided} of {rows} could not be judged", _REDUCE_THE_NOISE)
        return None

    @property
    def exit_code(self) -> ExitCode:
        return self.complaint.code if self.complaint else ExitCode.OK


class _Side:
    """BASE or NEW: each key's repeats, and their times."""

    def __init__(self, name: str, runs: Sequence[Run], relative_to: str | None) -> None:
        self.name, self.runs = name, newest_code(runs)
        self.gaps = gaps(self.runs)
        self.notes = [f"{name}: {sentence}" for sentence in self.gaps]
        if older := len(runs) - len(self.runs):
            self.notes.append(f"{name}: left out {older} older run(s) of other code or versions")
        if any(run.environment.get("virtual") for run in self.runs):
            self.notes.append(f"{name} is from a virtual GPU, so it has verdicts and no times.")
        self.repeats: dict[Key, list[Row]] = {}
        self.seeds: dict[Key, list[str]] = {}  # of each repeat
        self.times: dict[Key, list[Measurement]] = {}
        for run in self.runs:
            self._add(run, relative_to)

    def _add(self, run: Run, relative_to: str | None) -> None:
        references = {
            (row.op, row.case_id, row.mode, row.repeat): row
            for row in run.rows
            if row.backend == relative_to and row.has_valid_time
        }
        seed = run.seed
        for row in run.rows:
            key = key_of(row)
            self.repeats.setdefault(key, []).append(row)
            self.seeds.setdefault(key, []).append(seed)
            if not row.has_valid_time or row.backend == relative_to:
                continue
            reference = references.get((row.op, row.case_id, row.mode, row.repeat))
            if reference or relative_to is None:
                self.times.setdefault(key, []).append(measure(row, reference))

    def worst(self, key: Key, seeds: set[str]) -> int:
        """Returns the severity of a key's worst verdict on these seeds' inputs."""
        repeats = zip(self.repeats[key], self.seeds[key], strict=True)
        return max(severity(row.verdict or "pass") for row, seed in repeats if seed in seeds)

    @property
    def devices(self) -> set[str]:
        return {device for run in self.runs if (device := device_of(run.environment))}

    @property
    def settings(self) -> dict[str, str]:
        """Versions, and whatever else outside the code may explain a change."""
        found: dict[str, str] = {}
        for run in self.runs:
            found |= versions_of(run.environment)
            if threads := run.environment.get("cpu_threads"):
                found["CPU threads"] = str(threads)
        return found | {"seed": " and ".join(sorted({run.seed for run in self.runs}))}


def compare(
    base_runs: Sequence[Run],
    new_runs: Sequence[Run],
    *,
    threshold_pct: float = 5.0,
    relative_to: str | None = None,
    allow_mismatch: bool = False,
    strict: bool = False,
) -> Comparison:
    """Compares two sides' runs, oldest first. Those of a side's newest code are its repeats."""
    base, new = _Side("BASE", base_runs, relative_to), _Side("NEW", new_runs, relative_to)
    mismatches = _mismatches(base, new)
    if mismatches and not allow_mismatch:
        raise UsageError(
            f"these runs are not comparable ({'; '.join(mismatches)}). "
            "Pass --allow-mismatch to compare them anyway"
        )
    timed = [key for key in new.times if key in base.times and _is_right(key, base, new)]
    pairs = [Pair(base.times[key], new.times[key], (key.backend, key.mode)) for key in timed]
    effect_of = dict(zip(timed, effects(pairs), strict=True))

    rule = ChangeRule(1 + threshold_pct / 100, relative_to)
    changes, common = [], 0
    for key in new.repeats | base.repeats:
        before, after = base.repeats.get(key, []), new.repeats.get(key, [])
        if any(row.status != "skipped" for row in before + after):
            if before and after:
                common += 1
            change = rule.change(before, after, effect_of.get(key), _shift(key, base, new))
            changes.append(_with_doubts(change, rule.limit))
    changes.sort(key=worst_first)

    notes = base.notes + new.notes + _changed_code(base, new)
    if not relative_to:
        notes += _drift_warning(changes)
    differences = mismatches + _changed_settings(base, new)
    incomplete = [side.name for side in (base, new) if side.gaps]
    return Comparison(
        changes, threshold_pct, relative_to, differences, notes, common, incomplete, strict
    )


def _with_doubts(change: Change, limit: float) -> Change:
    """Marks a row that would pass without the evidence for it. A regression stays one."""
    if change.kind in (*REGRESSIONS, Kind.FAILING) or change.row.status != "ok":
        return change
    sides = {"BASE": change.base, "NEW": change.row}
    if unchecked := [name for name, row in sides.items() if is_unchecked(row)]:
        return replace(change, kind=Kind.UNCHECKED, detail=f"in {' and '.join(unchecked)}")
    # A better verdict says nothing about the time.
    if change.kind is Kind.FIXED and change.effect and change.effect.high > limit:
        return replace(change, kind=Kind.UNDECIDED)
    return change


def _drift_warning(changes: list[Change]) -> list[str]:
    """Warns if every backend of a case was slower, which is the sign of a slower machine."""
    timed = (change for change in changes if change.effect)
    cases = group_by(timed, lambda change: (change.row.op, change.row.case_id, change.row.mode))
    all_slower = sum(
        len(rows) > 1 and all(change.kind is Kind.SLOWER for change in rows)
        for rows in cases.values()
    )
    note = (
        f"Every backend was slower on {all_slower} of {len(cases)} case(s), as happens when the "
        "machine is slower. --relative-to BACKEND cancels that, and `run --repeats 3` measures it."
    )
    return [note] if all_slower else []


def _shift(key: Key, base: _Side, new: _Side) -> int:
    """Returns a number above 0 if NEW is less accurate on the same inputs, and below if more.

    Only shared seeds count: a kernel near a limit crosses it on some, without having changed.
    """
    seeds = set(base.seeds.get(key, ())) & set(new.seeds.get(key, ()))
    return new.worst(key, seeds) - base.worst(key, seeds) if seeds else 0


def _is_right(key: Key, *sides: _Side) -> bool:
    return all(row.verdict != "fail" for side in sides for row in side.repeats[key])


def _mismatches(base: _Side, new: _Side) -> list[str]:
    found = []
    if len(base.devices | new.devices) > 1:
        found.append(_difference("device", base.devices, new.devices))
    for name in ("timer", "cache"):
        for key, after in new.repeats.items():
            was = {getattr(row, name) for row in base.repeats.get(key, ()) if row.has_valid_time}
            now = {getattr(row, name) for row in after if row.has_valid_time}
            if len((was | now) - {None}) > 1:
                found.append(_difference(name, was - {None}, now - {None}))
                break
    return found


def _changed_code(base: _Side, new: _Side) -> list[str]:
    changes = code_changes(*(merged_code(run.code for run in side.runs) for side in (base, new)))
    if not changes:
        return []
    listed = "; ".join(changes[:_MOST_CODE_CHANGES])
    if len(changes) > _MOST_CODE_CHANGES:
        listed += f", and {len(changes) - _MOST_CODE_CHANGES} more"
    return [f"The code changed: {listed}."]


def _changed_settings(base: _Side, new: _Side) -> list[str]:
    before, after = base.settings, new.settings
    return [
        f"{name}: {before.get(name, 'none')} -> {after.get(name, 'none')}"
        for name in before | after
        if before.get(name) != after.get(name)
    ]


def _difference(name: str, before: set[str], after: set[str]) -> str:
    was, now = (" and ".join(sorted(side)) or "unknown" for side in (before, after))
    return f"{name}: {was} -> {now}"
