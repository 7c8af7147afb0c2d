"""Reads many results files, and works out which of them belong together."""

import dataclasses
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from tritonbench_attn.errors import UsageError
from tritonbench_attn.results.reader import Run, read_runs
from tritonbench_attn.results.records import Code, Coverage, code_changes, merged_code
from tritonbench_attn.results.repeats import group_by
from tritonbench_attn.results.row import Row

_CORE_LIBRARIES = ("torch", "triton")


@dataclass(frozen=True)
class Revision:
    """Runs of the same code, device and timer: shards of one run, or repeats of it."""

    runs: list[Run]  # oldest first

    @property
    def environment(self) -> dict[str, Any]:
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
        """Of the backends that a gate checked at all."""
        return [each for run in self.runs if run.rows for each in run.coverage if each["checked"]]

    @cached_property
    def rows(self) -> list[Row]:
        return [row for run in self.runs for row in run.rows]


def load_runs(paths: Iterable[Path]) -> list[Run]:
    """The runs in these files and folders, oldest first. A file named twice counts once."""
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


def device_of(environment: Mapping[str, Any]) -> str | None:
    """What makes timings comparable: the model of the device, not its index."""
    kind = environment.get("device_type") or (environment.get("device") or "").partition(":")[0]
    return environment.get("device_name") or kind or None


def versions_of(environment: Mapping[str, Any]) -> dict[str, str]:
    found = {name: environment.get(name) for name in (*_CORE_LIBRARIES, "driver", "python")}
    found |= environment.get("versions") or {}
    return {name: str(version) for name, version in found.items() if version is not None}


def _code_of(run: Run) -> Code:
    """The user's code in this run. The first release recorded only each file that was named."""
    method = run.header.get("method") or {}
    files = {name: str(value) for name, value in method.items() if name.startswith("digest of")}
    return run.code | {"the command": files}


def seed_of(run: Run) -> str:
    if (seed := (run.header.get("method") or {}).get("seed")) is not None:
        return str(seed)
    # The first release's `check` recorded it only here.
    given = re.findall(r"'--seed(?:=|', ')(\d+)'", str(run.header.get("command")))
    return given[-1] if given else "0"


def by_code(runs: Sequence[Run]) -> list[list[Run]]:
    """Groups that each measured the same code, ordered by their last run."""
    groups: list[tuple[object, Code, list[Run]]] = []
    for run in reversed(runs):
        versions, code = versions_of(run.environment), _code_of(run)
        base = (run.environment.get("git_commit"), *map(versions.get, _CORE_LIBRARIES))
        for index, (their_base, their_code, members) in enumerate(groups):
            if their_base == base and not code_changes(their_code, code):
                groups[index] = base, merged_code([their_code, code]), [run, *members]
                break
        else:
            groups.append((base, code, [run]))
    return [members for *_, members in reversed(groups)]


def revisions(runs: Sequence[Run]) -> list[Revision]:
    """Ordered by their last run, so the newest is last."""
    places = {id(run): place for place, run in enumerate(runs)}
    groups = [group for code in by_code(runs) for group in group_by(code, _conditions).values()]
    return [Revision(group) for group in sorted(groups, key=lambda group: places[id(group[-1])])]


def _conditions(run: Run) -> str:
    """Times taken under different conditions are not repeats of each other."""
    method, environment = run.header.get("method") or {}, run.environment
    timing = (method.get("timer"), method.get("cold_cache"), environment.get("cpu_threads"))
    return repr((device_of(environment), timing))


def newest_code(runs: Sequence[Run]) -> list[Run]:
    """The runs that measured the same code as the last one."""
    return by_code(runs)[-1]


def current(runs: Sequence[Run]) -> list[Revision]:
    """For each device, each case as the newest revision that has it measured it."""
    taken: set[tuple[object, ...]] = set()
    kept = []
    for revision in reversed(revisions(runs)):
        device = device_of(revision.environment)
        trimmed = [
            dataclasses.replace(run, rows=[r for r in run.rows if _slot(device, r) not in taken])
            for run in revision.runs
        ]
        taken.update(_slot(device, row) for row in revision.rows)
        if any(run.rows for run in trimmed):
            kept.append(Revision(trimmed))
    return kept[::-1]


def _slot(device: str | None, row: Row) -> tuple[object, ...]:
    return (device, row.op, row.case_id, row.mode, row.probe)


def gaps(runs: Sequence[Run]) -> list[str]:
    """One sentence for each way in which these runs are not whole."""
    unfinished = [
        f"the run of {run.path.name} did not finish: it has {_progress(run)}"
        for run in runs
        if not run.is_finished
    ]
    required = (coverage for run in runs for coverage in run.coverage if coverage["required"])
    shortfalls = filter(None, (coverage.get("shortfall") for coverage in required))
    missing = (sentence for group in by_code(runs) for sentence in _missing_shards(group))
    return list(dict.fromkeys([*unfinished, *shortfalls, *missing]))


def _progress(run: Run) -> str:
    planned = run.plan.get("planned_rows") or 0
    return f"{len(run.rows)}{f' of {planned}' * (planned > len(run.rows))} row(s)"


def _missing_shards(runs: Sequence[Run]) -> list[str]:
    sharded = (run for run in runs if run.header.get("shard"))
    sweeps = group_by(sharded, lambda run: (run.header.get("sweep"), run.header["shard"][1]))
    sentences = []
    for (_, total), shards in sweeps.items():
        present = {run.header["shard"][0] for run in shards}
        if absent := [f"{k}/{total}" for k in range(1, total + 1) if k not in present]:
            listed = ", ".join(absent[:8]) + (", ..." if len(absent) > 8 else "")
            sentences.append(f"the run of {shards[0].path.name} is missing shard {listed}")
    return sentences


def require_reference(backend: str, where: str, runs: Sequence[Run]) -> None:
    """Without a time for `backend`, --relative-to would compare nothing, and pass."""
    timed = {row.backend for run in newest_code(runs) for row in run.rows if row.has_valid_time}
    if backend not in timed:
        raise UsageError(
            f"--relative-to: {backend!r} has no time in {where}. "
            f"Timed there: {', '.join(sorted(timed)) or 'nothing'}"
        )
