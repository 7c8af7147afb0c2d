"""Reads many results files, and works out which of them belong together."""

import dataclasses
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from tritonbench_attn.errors import UsageError
from tritonbench_attn.results.reader import Run, read_runs
from tritonbench_attn.results.records import Code, Coverage, Environment, code_changes, merged_code
from tritonbench_attn.results.repeats import group_by
from tritonbench_attn.results.row import Row

BASELINE_FILE = "baseline.jsonl"
_CORE_LIBRARIES = ("torch", "triton")


@dataclass(frozen=True)
class Revision:
    """Runs of the same code, device and timer: shards of one run, or repeats of it."""

    runs: list[Run]  # oldest first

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
    def is_finished(self) -> bool:
        return all(run.is_finished for run in self.runs)

    @property
    def coverage(self) -> list[Coverage]:
        """The coverage of each backend that a gate checked at all."""
        backends = {row.backend for row in self.rows}
        found = (each for run in self.runs for each in run.coverage)
        return [each for each in found if each["checked"] and each["backend"] in backends]

    @cached_property
    def rows(self) -> list[Row]:
        return [row for run in self.runs for row in run.rows]


def load_runs(paths: Iterable[Path]) -> list[Run]:
    """Reads these files and folders, oldest run first. A file named twice counts once."""
    files = {os.path.realpath(file): file for path in paths for file in _files(path)}
    runs = [run for file in files.values() for run in read_runs(file)]
    return sorted(runs, key=lambda run: run.header.get("started") or "")


def _files(path: Path) -> list[Path]:
    if not os.path.isdir(path):
        return [path]
    found = sorted(
        file
        for file in path.rglob("*")
        if file.suffix.lower() == ".jsonl"
        and not file.is_dir()
        and not any(part.startswith(".") for part in file.relative_to(path).parts)
    )
    if not found:
        raise UsageError(f"{path} holds no results files (*.jsonl)")
    return found


def device_of(environment: Environment) -> str | None:
    """Returns the model of the device. That makes timings comparable; its index does not."""
    kind = environment.get("device_type") or (environment.get("device") or "").partition(":")[0]
    return environment.get("device_name") or kind or None


def versions_of(environment: Environment) -> dict[str, str]:
    found = {"driver": environment.get("driver"), "python": environment.get("python")}
    found |= environment.get("versions", {})
    return {name: version for name, version in found.items() if version is not None}


def by_code(runs: Sequence[Run]) -> list[list[Run]]:
    """Groups the runs that measured the same code. The group of the last run comes last."""
    groups: list[tuple[object, Code, list[Run]]] = []
    for run in reversed(runs):
        versions, code = versions_of(run.environment), run.code
        base = (run.environment.get("git_commit"), *map(versions.get, _CORE_LIBRARIES))
        for index, (their_base, their_code, members) in enumerate(groups):
            if their_base == base and not code_changes(their_code, code):
                groups[index] = base, merged_code([their_code, code]), [run, *members]
                break
        else:
            groups.append((base, code, [run]))
    return [members for *_, members in reversed(groups)]


def revisions(runs: Sequence[Run]) -> list[Revision]:
    """Groups runs by their code and their conditions. The newest group comes last."""
    places = {id(run): place for place, run in enumerate(runs)}
    groups = [group for code in by_code(runs) for group in group_by(code, conditions_of).values()]
    return [Revision(group) for group in sorted(groups, key=lambda group: places[id(group[-1])])]


def conditions_of(run: Run) -> str:
    """Returns what must be equal for two times to be repeats of each other."""
    method, environment = run.header.get("method", {}), run.environment
    timing = (method.get("timer"), method.get("warm_cache"), environment.get("cpu_threads"))
    return repr((device_of(environment), timing))


def newest_code(runs: Sequence[Run]) -> list[Run]:
    """Returns the runs that measured the same code as the last one."""
    return by_code(runs)[-1]


def current(runs: Sequence[Run]) -> list[Revision]:
    """Keeps each case of each device only in the newest revision that measured it."""
    taken: set[tuple[object, ...]] = set()
    kept = []
    for revision in reversed(revisions(runs)):
        device = device_of(revision.environment)
        trimmed = [_without(run, taken, device) for run in _without_early_checks(revision.runs)]
        taken.update(_slot(device, row) for row in revision.rows)
        for coverage in revision.coverage:
            if _is_whole(coverage) and revision.is_finished:
                taken.add((device, coverage["backend"]))
        if any(run.rows for run in trimmed):
            kept.append(Revision(trimmed))
    return kept[::-1]


def _is_whole(coverage: Coverage) -> bool:
    return bool(coverage.get("has_every_probe")) and coverage.get("level") != "quick"


def _without_early_checks(runs: Sequence[Run]) -> list[Run]:
    """Drops the quick checks and reruns that passed before a whole gate of the same code."""
    kept: list[Run] = []
    gated: set[str] = set()
    for run in reversed(runs):
        if not (_is_a_small_pass(run) and {row.backend for row in run.rows} <= gated):
            kept.insert(0, run)
        if run.is_finished:
            gated.update(each["backend"] for each in run.coverage if _is_whole(each))
    return kept


def _is_a_small_pass(run: Run) -> bool:
    if not (run.coverage and run.is_finished) or any(map(_is_whole, run.coverage)):
        return False
    is_quick = all(c.get("level") == "quick" and c.get("has_every_probe") for c in run.coverage)
    is_one_trial = len({(row.probe, row.trial, row.case_id) for row in run.rows}) == 1
    has_passed = all(row.verdict == "pass" or row.status == "skipped" for row in run.rows)
    return (is_quick or is_one_trial) and has_passed


def _without(run: Run, taken: set[tuple[object, ...]], device: str | None) -> Run:
    """Drops the rows whose slot is taken, and the trials of a kernel that was gated anew."""
    rows = [
        row
        for row in run.rows
        if _slot(device, row) not in taken and not (row.probe and (device, row.backend) in taken)
    ]
    if len(rows) == len(run.rows):
        return run
    return dataclasses.replace(run, rows=rows, end={})  # what it said at its end no longer holds


def _slot(device: str | None, row: Row) -> tuple[object, ...]:
    """A case's backends were timed together, so they are replaced together. Trials are not."""
    trial = (row.backend, row.probe, row.trial) if row.probe else None
    return (device, row.op, row.case_id, row.mode, trial)


def gaps(runs: Sequence[Run]) -> list[str]:
    """Returns a sentence for each way in which these runs are not whole."""
    required = (coverage for run in runs for coverage in run.coverage if coverage["required"])
    shortfalls = filter(None, (coverage.get("shortfall") for coverage in required))
    return list(dict.fromkeys([*missing_rows(runs), *shortfalls]))


def missing_rows(runs: Sequence[Run]) -> list[str]:
    """Returns a sentence for each run that did not finish, and each sweep that lacks a shard."""
    unfinished = [
        f"the run of {run.path.name} did not finish: it has {_progress(run)}"
        for run in runs
        if not run.is_finished
    ]
    return unfinished + [sentence for group in by_code(runs) for sentence in _missing_shards(group)]


def _progress(run: Run) -> str:
    planned = run.plan.get("planned_rows") or 0
    if planned > len(run.rows):
        return f"{len(run.rows)} of {planned} row(s)"
    return f"{len(run.rows)} row(s)"


def _missing_shards(runs: Sequence[Run]) -> list[str]:
    sweeps: dict[tuple[str | None, int], dict[int, Run]] = {}
    for run in runs:
        if shard := run.header.get("shard"):
            index, total = shard
            sweeps.setdefault((run.header.get("sweep"), total), {}).setdefault(index, run)
    sentences = []
    for (_, total), shards in sweeps.items():
        if absent := [f"{k}/{total}" for k in range(1, total + 1) if k not in shards]:
            listed = ", ".join(absent[:8]) + (", ..." if len(absent) > 8 else "")
            first = next(iter(shards.values()))
            sentences.append(f"the run of {first.path.name} is missing shard {listed}")
    return sentences


def require_reference(backend: str, where: str, runs: Sequence[Run]) -> None:
    """Raises UsageError if `backend` has no time, or --relative-to would compare nothing."""
    timed = {row.backend for run in newest_code(runs) for row in run.rows if row.has_valid_time}
    if backend not in timed:
        raise UsageError(
            f"--relative-to: {backend!r} has no time in {where}. "
            f"Timed there: {', '.join(sorted(timed)) or 'nothing'}"
        )
