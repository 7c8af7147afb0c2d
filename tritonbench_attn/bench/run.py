"""`run`: from a config to its rows, here or on Slurm."""

import contextlib
import dataclasses
import importlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tritonbench_attn.backends import aliases
from tritonbench_attn.backends.selection import Selection, select
from tritonbench_attn.bench import resume, slurm, sweep
from tritonbench_attn.bench.case_driver import CaseDriver
from tritonbench_attn.bench.peaks import Peaks
from tritonbench_attn.bench.plan import PlanEntry, registered_name
from tritonbench_attn.config import DEFAULT_BASELINE, DEFAULT_RIVAL, RunConfig
from tritonbench_attn.errors import ExitCode, RunError, UsageError, warn
from tritonbench_attn.gate.coverage import unmatched
from tritonbench_attn.process.protocol import FindPeaks, RequireTimer
from tritonbench_attn.process.supervisor import WorkerLost
from tritonbench_attn.process.workers import Workers
from tritonbench_attn.progress import log, progress
from tritonbench_attn.results.complaints import Complaint, run_complaints, slowdowns
from tritonbench_attn.results.reader import read_file
from tritonbench_attn.results.records import Environment, Header
from tritonbench_attn.results.row import BROKEN, Row
from tritonbench_attn.results.writer import ResultsWriter, default_path, require_new
from tritonbench_attn.revisions import against
from tritonbench_attn.revisions.changes import Against
from tritonbench_attn.revisions.two_revisions import TwoRevisions, workers_for
from tritonbench_attn.workloads.workload import Problem


@dataclass(frozen=True)
class Finished:
    path: Path
    environment: Mapping[str, Any]
    rows: list[Row]
    complaints: list[Complaint]
    against: Against | None = None


def run(config: RunConfig) -> Finished:
    if config.against is not None:
        config = against.with_its_policy(config)
    finished, baseline = (_on_slurm if config.slurm_shards else _here)(config)
    if finished.rows and (complaint := unmatched(config.configs, finished.rows)):
        finished.complaints.append((ExitCode.COULD_NOT_RUN, complaint))
    if config.each_config and not any(row.configs for row in finished.rows):
        warn("--each-config added no row, as no backend launched an autotuned Triton kernel")
    if finished.against:
        finished.complaints.extend(against.complaints_of(finished.against))
        return dataclasses.replace(finished, against=against.with_figures(finished.against, config))
    if config.max_slowdown is not None and baseline and finished.rows:
        finished.complaints.extend(slowdowns(finished.rows, baseline, config.max_slowdown))
    return finished


def dry_run(config: RunConfig) -> tuple[list[PlanEntry], Environment]:
    """It refuses whatever `run` would refuse."""
    if config.save and not config.resume:
        require_new(config.save)
    if config.slurm_shards:
        slurm.require_usable(config.slurm_options)
    with contextlib.ExitStack() as stack:
        pools, selection, problems = _start(config, stack)
        driver = CaseDriver(pools[0], config, selection)
        shard = sweep.take_shard(problems, config.shard)
        entries = [entry for problem in shard for entry in driver.plan(problem, selection.backends)]
    return entries, pools[0].environment


def _start(
    config: RunConfig, stack: contextlib.ExitStack
) -> tuple[list[Workers], Selection, list[Problem]]:
    pools = [
        stack.enter_context(workers_for(each, runs_installed=True))
        for each in _on_each_device(config)
    ]
    for module in ("scipy.special", "pandas", "tabulate"):  # while the workers import torch
        importlib.import_module(module)
    for workers in pools:
        workers.load()
    selection, problems = _select(config, pools[0]), pools[0].problems()
    _require_alike([workers.environment for workers in pools])
    if not config.slurm_shards:  # whose nodes have other devices
        pools[0].first.ask(RequireTimer(config))
    return pools, selection, problems


def _here(config: RunConfig) -> tuple[Finished, str | None]:
    path = config.save or default_path("run")
    with contextlib.ExitStack() as stack:
        writer = stack.enter_context(ResultsWriter(path, resume=config.resume))
        earlier = read_file(path) if config.resume and path.stat().st_size else None
        pools, selection, problems = _start(config, stack)
        workers, shard = pools[0], sweep.take_shard(problems, config.shard)
        peaks = _find_peaks(pools, selection, problems)
        header = _header(config, workers, selection, problems, peaks)
        if earlier:
            resume.require_same(earlier, header, workers.code(selection.backends))
            writer.continue_run(header, earlier.code)
        else:
            writer.start_run(header)

        rows = list(earlier.rows) if earlier else []
        tasks = sweep.missing_tasks(shard, selection.backends, config.repeats, rows)
        for pool in pools:
            pool.keep_only(selection.backends)
        drivers = [CaseDriver(pool, config, selection, peaks) for pool in pools]
        _run_and_record(tasks, drivers, writer, rows, stops_at_error=config.stops_at_error)
        compared = None
        if isinstance(workers, TwoRevisions):
            for tasks in against.further_repeats(rows, shard, selection.olds, config):
                for pool in pools:
                    pool.restart(selection.backends)
                _run_and_record(tasks, drivers, writer, rows, stops_at_error=False)
            in_order = _in_plan_order(rows, problems, selection.backends)
            compared = against.conclude(in_order, selection.olds, workers, config)
            for change in compared.changes:
                if change.row.probe:  # so that a report of this file shows the failure too
                    writer.add(change.row)
        if earlier and not resume.finishes(earlier, header):
            warn(f"{path} stays incomplete: resume it with the command that was cut short")
        elif not sweep.missing_tasks(shard, selection.backends, config.repeats, rows):
            writer.end_run()
        idle = _idle(drivers[0], rows, problems, shard)

    if not shard:
        log(f"this shard is empty: the sweep has only {len(problems)} cases")
    rows = _in_plan_order(rows, problems, selection.backends)
    current = [row for row in rows if row.backend not in selection.olds.values()]
    complaints = list(run_complaints(current, idle)) if shard or idle else []
    return Finished(path, header["environment"], rows, complaints, compared), selection.baseline


def _find_peaks(
    pools: Sequence[Workers], selection: Selection, problems: Sequence[Problem]
) -> Peaks | None:
    """Measuring them leaves a CPU process 0.5% faster, so every one that is to be timed does it."""
    request, first = FindPeaks(frozenset(each.case.dtype for each in problems)), pools[0].first
    peaks = first.ask(request)
    for worker in {pool.of(name) for pool in pools for name in selection.backends} - {first}:
        with contextlib.suppress(WorkerLost):  # its own rows will say what is wrong with it
            worker.ask(request)
    return peaks


def _header(
    config: RunConfig,
    workers: Workers,
    selection: Selection,
    problems: Sequence[Problem],
    peaks: Peaks | None,
) -> Header:
    method = resume.method_record(config, selection.baseline, workers.digests)
    if isinstance(workers, TwoRevisions):
        method["against"] = workers.revision.commit
    cases = len(sweep.take_shard(problems, config.shard))
    return {
        "command": list(config.command_line),
        "environment": {**workers.environment, "peaks": peaks.stored() if peaks else None},
        "method": method,
        "sweep": sweep.sweep_id(problems, selection.backends),
        "shard": list(config.shard) if config.shard else None,
        "planned_rows": cases * len(selection.backends) * config.repeats,
    }


def _idle(
    driver: CaseDriver, rows: Sequence[Row], problems: Sequence[Problem], shard: Sequence[Problem]
) -> frozenset[str]:
    """The backends that were asked for, and run no case in this shard or in another."""
    idle = driver.selection.required - {row.backend for row in rows if row.status != "skipped"}
    ours = set(shard)
    elsewhere = [problem for problem in problems if problem not in ours]
    return frozenset(name for name in idle if not driver.runs_any(elsewhere, name))


def _on_slurm(config: RunConfig) -> tuple[Finished, str | None]:
    # Bad input is refused here, and not in the queue. A login node has no GPU.
    with Workers(dataclasses.replace(config, device="cpu", arch=None)) as workers:
        workers.load()
        selection = _select(config, workers)
        workers.problems()
    count, folder = config.slurm_shards or 1, config.save or default_path("slurm").with_suffix("")
    gpus = 0 if config.device == "cpu" or config.arch else len(config.devices) or 1
    arguments = slurm.shard_arguments(config.command_line[2:])
    log(f"submitting {count} shards; results and logs go to {folder}")
    troubles = slurm.run_shards(arguments, count, folder, config.slurm_options, gpus=gpus)
    files = [slurm.shard_file(folder, k, count) for k in range(1, count + 1)]
    runs = [read_file(file) for file in files if file.exists()]
    if not runs:
        raise RunError("; ".join(troubles))
    rows = [row for each in runs for row in each.rows]
    rows.sort(key=lambda row: row.backend != selection.baseline)
    complaints = [(ExitCode.COULD_NOT_RUN, trouble) for trouble in troubles]
    complaints += run_complaints(rows, selection.required)
    return Finished(folder, runs[0].environment, rows, complaints), selection.baseline


def _on_each_device(config: RunConfig) -> list[RunConfig]:
    return [dataclasses.replace(config, device=device) for device in config.devices] or [config]


def _select(config: RunConfig, workers: Workers) -> Selection:
    known, only = workers.backends, config.only
    if only and config.matches_prefixes:
        only = (config.baseline or DEFAULT_BASELINE, *aliases.starting_with(only, known))
    for notice in aliases.substitutions([*only, config.baseline or ""], known):
        log(f"note: {notice}")
    if config.against is not None and not (only or config.locations):
        raise UsageError("--against needs your kernel: name it with --kernel, --plugin or --only")
    own = list(workers.kernels) if config.against is None else workers.own()
    is_open_choice = not config.chosen and config.against is None
    rivals: Sequence[str] = ()
    # --max-slowdown judges every backend, so a slow library would fail the user's gate.
    if is_open_choice and config.max_slowdown is None:
        rivals = workers.installed_backends if config.workload.suites else [DEFAULT_RIVAL]
    selection = select(
        known,
        only=[aliases.ours(name, known) for name in only],
        skip=[aliases.ours(name, known) for name in config.skip],
        kernels=[workers.kernels.get(name, name) for name in config.chosen or own],
        rivals=rivals,
        baseline=config.baseline and aliases.ours(config.baseline, known),
        default_baseline=DEFAULT_BASELINE,
        adds_baseline=is_open_choice,
    )
    return workers.paired(selection)


def _require_alike(environments: Sequence[Environment]) -> None:
    """A file has one environment, and rows on one GPU would disturb each other."""
    if len(models := {environment["device_name"] for environment in environments}) > 1:
        raise UsageError(f"--devices must be alike, not {' and '.join(sorted(models))}")
    gpus = [e["device"] for e in environments if e["device_type"] != "cpu"]
    if len(set(gpus)) < len(gpus):
        raise UsageError("--devices names one GPU twice")


class _FirstError(Exception):
    pass


def _run_and_record(
    tasks: Sequence[sweep.Task],
    drivers: Sequence[CaseDriver],
    writer: ResultsWriter,
    rows: list[Row],
    *,
    stops_at_error: bool,
) -> None:
    with progress(sum(len(task.backends) for task in tasks)) as advance:

        def record(row: Row) -> None:
            for driver in drivers:
                writer.add_code(driver.workers.code([row.backend]))
            writer.add(row)
            # The file keeps the samples, and only a comparison needs them again.
            is_compared = bool(drivers[0].selection.olds)
            rows.append(row if is_compared else dataclasses.replace(row, samples_ms=None))
            advance(f"{row.case_id} {row.backend}", row.backend == registered_name(row.backend))
            if stops_at_error and row.status in BROKEN:
                raise _FirstError

        try:
            sweep.run_tasks(tasks, drivers, record)
        except _FirstError:
            log("stopped at the first error")
        except KeyboardInterrupt:
            hint = f"; to go on, add --resume {writer.path}" * (not drivers[0].selection.olds)
            log(f"{len(rows)} rows are saved{hint}")
            raise


def _in_plan_order(
    rows: list[Row], problems: Sequence[Problem], backends: Sequence[str]
) -> list[Row]:
    places = {(p.op, p.case.id, p.mode.value): index for index, p in enumerate(problems)}
    ranks = {name: index for index, name in enumerate(backends)}
    return sorted(
        rows,
        key=lambda r: (
            places.get((r.op, r.case_id, r.mode), -1),
            ranks.get(registered_name(r.backend), -1),
            r.backend not in ranks,
        ),
    )
