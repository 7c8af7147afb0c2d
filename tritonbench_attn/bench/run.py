"""`run`: from a config to its rows, here or on Slurm."""

import contextlib
import dataclasses
import functools
import importlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tritonbench_attn.backends import aliases
from tritonbench_attn.backends.selection import Selection, select
from tritonbench_attn.bench import resume, slurm, sweep
from tritonbench_attn.bench.case_driver import CaseDriver
from tritonbench_attn.bench.entry import PlanEntry
from tritonbench_attn.bench.peaks import Peaks
from tritonbench_attn.bench.requests import FindPeaks, RequireTimer
from tritonbench_attn.config import DEFAULT_BASELINE, DEFAULT_RIVAL, Config, RunConfig
from tritonbench_attn.errors import RunError, UsageError, require_known, warn
from tritonbench_attn.family import all_families
from tritonbench_attn.files import make_folder
from tritonbench_attn.problem import Problem
from tritonbench_attn.process.supervisor import WorkerLost
from tritonbench_attn.process.workers import Workers
from tritonbench_attn.progress import log, progress
from tritonbench_attn.results.complaints import run_complaints, slowdowns, unmatched
from tritonbench_attn.results.outcome import Complaint, doubt
from tritonbench_attn.results.reader import read_file
from tritonbench_attn.results.records import EndLine, Environment, Header
from tritonbench_attn.results.row import BROKEN, Row, registered_name
from tritonbench_attn.results.writer import ResultsWriter, default_path, require_new

MakeWorkers = Callable[[Config], Workers]
_WITH_INSTALLED_BACKENDS: MakeWorkers = functools.partial(Workers, runs_installed=True)


@dataclass(frozen=True)
class Finished:
    path: Path
    environment: Environment
    rows: list[Row]
    complaints: list[Complaint]


def run(config: RunConfig) -> Finished:
    if config.slurm:
        return _on_slurm(config)
    with contextlib.ExitStack() as stack:
        running = OpenRun(config, stack)
        running.measure(running.missing_tasks())
        return running.finish()


def dry_run(
    config: RunConfig, make_workers: MakeWorkers = _WITH_INSTALLED_BACKENDS
) -> tuple[list[PlanEntry], Environment]:
    """Returns the plan, and refuses whatever `run` would refuse."""
    if config.save:
        require_new(config.save)
    if config.slurm:
        slurm.require_usable(config.slurm_options)
    with contextlib.ExitStack() as stack:
        pools, selection, problems = _start(config, stack, make_workers)
        driver = CaseDriver(pools[0], config, selection)
        shard = sweep.take_shard(problems, config.shard)
        entries = [entry for problem in shard for entry in driver.plan(problem, selection.backends)]
    return entries, pools[0].environment


class _FirstError(Exception):
    """--exit-on-exception ends the run here."""


class OpenRun:
    """A run on this machine, whose workers have started and whose results file is open."""

    def __init__(
        self,
        config: RunConfig,
        stack: contextlib.ExitStack,
        make_workers: MakeWorkers = _WITH_INSTALLED_BACKENDS,
    ) -> None:
        self._config = config
        path = config.resume or config.save or default_path("run")
        self.writer = stack.enter_context(ResultsWriter(path, resume=bool(config.resume)))
        if config.trace_folder:
            make_folder(config.trace_folder)
        self._earlier = read_file(path) if config.resume and path.stat().st_size else None
        self.pools, self.selection, self._problems = _start(config, stack, make_workers)
        self.shard = sweep.take_shard(self._problems, config.shard)
        peaks = _find_peaks(self.pools, self.selection, self._problems)
        self._header = self._make_header(peaks)
        self.rows: list[Row] = []
        self._is_settled = False  # its rows are all that it needs, whatever was planned
        if self._earlier:
            code = self.pools[0].code(self.selection.backends)
            resume.require_same(self._earlier, self._header, code)
            self.writer.continue_run(self._header, self._earlier.code)
            self.rows += self._earlier.rows
        else:
            self.writer.start_run(self._header)
        for pool in self.pools:
            pool.keep_only(self.selection.backends)
        self._drivers = [CaseDriver(pool, config, self.selection, peaks) for pool in self.pools]

    def missing_tasks(self) -> list[sweep.Task]:
        return sweep.missing_tasks(
            self.shard, self.selection.backends, self._config.repeats, self.rows
        )

    def measure(self, tasks: Sequence[sweep.Task]) -> None:
        """Runs the tasks, and adds their rows to the file and to `rows`."""
        with progress(sum(len(task.backends) for task in tasks)) as advance:
            try:
                sweep.run_tasks(tasks, self._drivers, functools.partial(self._record, advance))
            except _FirstError:
                log("stopped at the first error")
            except KeyboardInterrupt:
                hint = "" if self.selection.olds else f"; to go on, add --resume {self.writer.path}"
                log(f"{len(self.rows)} rows are saved{hint}")
                raise

    def check_untimed(self, backends: Sequence[str]) -> list[Row]:
        """Has these backends answer each problem, with no timing. It records nothing."""
        config = dataclasses.replace(self._config, is_timed=False)
        driver = CaseDriver(self.pools[0], config, self.selection)
        tasks = sweep.missing_tasks(self.shard, backends, 1, ())
        rows: list[Row] = []
        with progress(len(tasks) * len(backends)) as advance:
            for task in tasks:
                rows += driver.run(task.problem, task.backends)
                advance(task.problem.case.id, len(backends))
        return rows

    def settle_for(self, rows: Sequence[Row]) -> None:
        """Records these rows in place of all that were planned."""
        for row in rows:
            self._record(lambda *_: None, row)
        self._is_settled = True

    def restart_workers(self) -> None:
        for pool in self.pools:
            pool.restart(self.selection.backends)

    def rows_in_order(self) -> list[Row]:
        return _in_plan_order(self.rows, self._problems, self.selection.backends)

    def finish(self, more: Iterable[Complaint] = (), end: EndLine | None = None) -> Finished:
        """Says what the rows amount to, and marks the file as whole if it is."""
        path = self.writer.path
        if not self.shard:
            log(f"this shard is empty: the sweep has only {len(self._problems)} cases")
        rows, idle = self.rows_in_order(), self._idle_backends()
        current = [row for row in rows if row.backend not in self.selection.olds.values()]
        complaints = list(run_complaints(current, idle)) if self.shard or idle else []
        complaints += [*_about_the_flags(self._config, self.selection, rows), *more]
        if self._earlier and not resume.finishes(self._earlier, self._header):
            warn(f"{path} stays incomplete: resume it with the command that was cut short")
        elif self._is_settled or not self.missing_tasks():
            self.writer.end_run(complaints, end)
        return Finished(path, self._header["environment"], rows, complaints)

    def _make_header(self, peaks: Peaks | None) -> Header:
        config, workers, backends = self._config, self.pools[0], self.selection.backends
        method = resume.method_record(config, self.selection.baseline)
        header: Header = {
            "command": list(config.command_line),
            "environment": {**workers.environment, "peaks": peaks.stored() if peaks else None},
            "method": method,
            "sweep": sweep.sweep_id(self._problems, backends),
            "shard": list(config.shard) if config.shard else None,
            "planned_rows": len(self.shard) * len(backends) * config.repeats,
            "definitions": workers.definitions,
        }
        if revision := workers.revision:
            method["against"] = revision.commit
            header["against"] = {
                "revision": revision.label,
                "commit": revision.commit,
                "threshold": config.threshold,
                "olds": dict(self.selection.olds),
            }
        return header

    def _record(self, advance: Callable[[str, int], None], row: Row) -> None:
        for pool in self.pools:
            self.writer.add_code(pool.code([row.backend]))
        self.writer.add(row)
        # The file keeps the samples, and only a comparison needs them again.
        self.rows.append(row if self.selection.olds else dataclasses.replace(row, samples_ms=None))
        is_planned = row.backend == registered_name(row.backend)  # --each-config adds others
        advance(f"{row.case_id} {row.backend}", int(is_planned))
        is_planned_repeat = row.repeat < self._config.repeats  # --against adds others
        if self._config.exit_on_exception and row.status in BROKEN and is_planned_repeat:
            raise _FirstError

    def _idle_backends(self) -> list[str]:
        """Returns those that were asked for, and run no case in this shard or in another."""
        idle = self.selection.required - {r.backend for r in self.rows if r.status != "skipped"}
        ours = set(self.shard)
        elsewhere = [problem for problem in self._problems if problem not in ours]
        return [name for name in idle if not self._drivers[0].runs_any(elsewhere, name)]


def _start(
    config: RunConfig, stack: contextlib.ExitStack, make_workers: MakeWorkers
) -> tuple[list[Workers], Selection, list[Problem]]:
    """Starts a pool of workers on each device, and finds the backends and the problems."""
    pools = [stack.enter_context(make_workers(each)) for each in _on_each_device(config)]
    for module in ("scipy.special", "tabulate"):  # while the workers import torch
        importlib.import_module(module)
    for workers in pools:
        workers.load()
    selection, problems = _select(config, pools[0])
    _require_alike([workers.environment for workers in pools])
    if not config.slurm:  # whose nodes have other devices
        pools[0].first.ask(RequireTimer(config))
    return pools, selection, problems


def _about_the_flags(
    config: RunConfig, selection: Selection, rows: Sequence[Row]
) -> Iterator[Complaint]:
    """Yields what the rows lack of all that --config and --max-slowdown ask."""
    if config.each_config and not any(row.autotuned for row in rows):
        warn("--each-config added no row, as no backend launched an autotuned Triton kernel")
    if not rows:
        return
    if complaint := unmatched(config.configs, rows):
        yield doubt(complaint, "List the configurations with --each-config.")
    if config.max_slowdown is not None and selection.baseline:
        yield from slowdowns(rows, selection.baseline, config.max_slowdown)


def _find_peaks(
    pools: Sequence[Workers], selection: Selection, problems: Sequence[Problem]
) -> Peaks | None:
    """Measures the peaks in every worker, since that leaves a CPU process 0.5% faster."""
    request, first = FindPeaks(frozenset(each.case.dtype for each in problems)), pools[0].first
    peaks = first.ask(request)
    for worker in {pool.of(name) for pool in pools for name in selection.backends} - {first}:
        with contextlib.suppress(WorkerLost):  # its own rows will say what is wrong with it
            worker.ask(request)
    return peaks


def _on_slurm(config: RunConfig) -> Finished:
    # Bad input is refused here, and not in the queue. A login node has no GPU.
    with Workers(dataclasses.replace(config, device="cpu", arch=None)) as workers:
        workers.load()
        selection, _ = _select(config, workers)
    count = config.slurm or 1
    folder = config.save or default_path("slurm").with_suffix("")
    gpus = 0 if config.device == "cpu" or config.arch else len(config.devices) or 1
    log(f"submitting {count} shards; results and logs go to {folder}")
    troubles = slurm.run_shards(
        config.shard_flags(), count, folder, config.slurm_options, gpus=gpus
    )
    files = [slurm.shard_file(folder, k, count) for k in range(1, count + 1)]
    runs = [read_file(file) for file in files if file.exists()]
    if not runs:
        raise RunError("; ".join(troubles))
    rows = [row for each in runs for row in each.rows]
    rows.sort(key=lambda row: row.backend != selection.baseline)
    complaints = [doubt(trouble, "Read that log, and run the shard again.") for trouble in troubles]
    complaints += run_complaints(rows, selection.required)
    complaints += _about_the_flags(config, selection, rows)
    # No shard knows what the whole sweep lacks, and a report of the folder must.
    if whole := next((each for each in runs if each.is_finished), None):
        with ResultsWriter(whole.path, resume=True) as writer:
            writer.end_run(complaints)
    return Finished(folder, runs[0].environment, rows, complaints)


def _on_each_device(config: RunConfig) -> list[RunConfig]:
    return [dataclasses.replace(config, device=device) for device in config.devices] or [config]


def _select(config: RunConfig, workers: Workers) -> tuple[Selection, list[Problem]]:
    """Chooses the backends and the problems. If the user named no backend, all that fit run.

    A plain --kernel also gets rivals: `sdpa`, or under --suite every installed backend.
    `benchmark()` and --against name their whole lineup, and so get neither rivals nor a default
    baseline.
    """
    known, only = list(workers.backends), config.only
    if only and config.only_match_mode == "prefix-with-baseline":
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
        rivals = list(workers.installed_backends) if config.workload.suites else [DEFAULT_RIVAL]
    named = [aliases.ours(name, known) for name in only]
    kernels = [workers.kernels.get(name, name) for name in config.chosen or own]
    baseline = aliases.ours(config.baseline, known) if config.baseline else None
    require_known("backend", [*named, *kernels], known)
    subjects = [*named, *kernels] or workers.own() or ([baseline] if baseline else [])
    problems = workers.problems(subjects)
    selection = select(
        workers.backends,
        {problem.case.family for problem in problems},
        only=named,
        skip=[aliases.ours(name, known) for name in config.skip],
        kernels=kernels,
        rivals=rivals,
        baseline=baseline,
        default_baselines=[family.baseline for family in all_families()],
        adds_baseline=is_open_choice,
    )
    return workers.paired(selection), problems


def _require_alike(environments: Sequence[Environment]) -> None:
    """Refuses devices that differ, as a file has one environment, and a GPU named twice."""
    if len(models := {environment["device_name"] for environment in environments}) > 1:
        raise UsageError(f"--devices must be alike, not {' and '.join(sorted(models))}")
    gpus = [e["device"] for e in environments if e["device_type"] != "cpu"]
    if len(set(gpus)) < len(gpus):
        raise UsageError("--devices names one GPU twice")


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
