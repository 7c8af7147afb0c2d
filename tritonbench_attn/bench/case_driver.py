"""Produces one row for each backend of a problem. It restarts workers until all have one."""

import dataclasses
import functools
import shlex
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tritonbench_attn.backends.selection import Selection
from tritonbench_attn.bench.entry import Facts, PlanEntry
from tritonbench_attn.bench.peaks import Peaks
from tritonbench_attn.bench.requests import CountWork, Decide, FindConfigs, FindPeaks
from tritonbench_attn.bench.side_by_side import SideBySide
from tritonbench_attn.bench.summaries import with_figures, with_own_baselines
from tritonbench_attn.config import RunConfig, config_flags
from tritonbench_attn.launches.configs import kernel_of
from tritonbench_attn.problem import Problem
from tritonbench_attn.process.supervisor import WorkerLost
from tritonbench_attn.process.workers import Workers
from tritonbench_attn.results.records import Accuracy
from tritonbench_attn.results.row import Row, registered_name


@dataclass(frozen=True)
class CaseDriver:
    workers: Workers
    config: RunConfig
    selection: Selection
    peaks: Peaks | None = None

    def plan(self, problem: Problem, backends: Sequence[str]) -> Iterator[PlanEntry]:
        obstacle = None
        try:
            facts = self.workers.planner.ask(CountWork(problem))
        except WorkerLost as lost:  # the case itself (a mask_mod, say) fails everyone
            facts, obstacle = Facts(), lost.reason
        for name in backends:
            command = self.workers.rerun_command("run", name, *facts.flags, "--only", name)
            repro = shlex.join(command) if command and not obstacle else None
            entry = PlanEntry(problem.op, problem.case, problem.mode, name, facts, repro)
            yield dataclasses.replace(entry, obstacle=obstacle) if obstacle else self._decide(entry)

    def run(self, problem: Problem, backends: Sequence[str]) -> Iterator[Row]:
        rows = self._run(problem, backends)
        if self.config.each_config:  # a backend's own row comes last, as --resume looks for that
            return iter(sorted(rows, key=lambda row: row.backend in backends))
        return rows

    def _run(self, problem: Problem, backends: Sequence[str]) -> Iterator[Row]:
        """Yields the rows. A baseline that is not among `backends` also runs, but gets no row."""
        baselines, family = self.selection.baselines, problem.case.family
        baseline = [baselines[family]] if family in baselines else []
        runnable: dict[str, PlanEntry] = {}
        for entry in self.plan(problem, list(dict.fromkeys([*baseline, *backends]))):
            if not entry.obstacle:
                runnable[entry.backend] = entry
            elif entry.backend in backends:
                yield entry.row()
        if not any(name in runnable for name in backends):
            return

        if self.config.each_config:
            for name in backends:
                if name in runnable:
                    runnable |= self._each_config(runnable[name])
        out_of_memory = []
        for row in self._measure(runnable):
            if registered_name(row.backend) not in backends:
                continue
            if row.status == "oom" and row.verdict != "fail":
                out_of_memory.append(runnable[row.backend])
            elif baseline and baseline[0] not in backends and row.samples_ms:
                # Its rounds are not those of the baseline's stored row.
                yield dataclasses.replace(row, resumed=True)
            else:
                yield row
        for entry in out_of_memory:
            yield from self._measure_alone(entry)

    def runs_any(self, problems: Sequence[Problem], backend: str) -> bool:
        """Whether a backend takes any of these problems. Only a real call can show that."""
        brief = dataclasses.replace(
            self.config, warmup=0, rep=0, sleep=0, profile=None, metrics=(), each_config=False
        )
        driver = CaseDriver(self.workers, brief, dataclasses.replace(self.selection, baselines={}))
        rows = (row for problem in problems for row in driver.run(problem, [backend]))
        return any(row.status != "skipped" for row in rows)

    def _each_config(self, entry: PlanEntry) -> dict[str, PlanEntry]:
        """Makes an entry for each autotuner configuration, varying one kernel at a time."""
        try:
            names = self.workers.of(entry.backend).ask(FindConfigs(entry, self.config))
        except WorkerLost:  # its own row will say so
            return {}
        has_one_kernel = len(set(map(kernel_of, names))) == 1
        entries = {}
        for name in names:
            backend = f"{entry.backend}[{name.partition(':')[2] if has_one_kernel else name}]"
            repro = entry.repro and f"{entry.repro} {shlex.join(config_flags([name]))}"
            entries[backend] = dataclasses.replace(
                entry, backend=backend, repro=repro, configs=(name,)
            )
        return entries

    def _decide(self, entry: PlanEntry) -> PlanEntry:
        try:
            request = Decide(entry, is_named=entry.backend in self.selection.named)
            return self.workers.of(entry.backend).ask(request)
        except WorkerLost as lost:
            return dataclasses.replace(entry, obstacle=lost.reason)

    def _measure(self, entries: dict[str, PlanEntry]) -> Iterator[Row]:
        """Measures backends side by side, starting again with the rest when a worker is lost.

        If a loss gives nobody a row, each that is left is measured alone. One that is alone is
        to blame for any loss, and so always gets its row.
        """
        pending = dict(entries)
        baseline = self.selection.baselines.get(next(iter(entries.values())).case.family)
        is_baseline_oom = False
        while pending:
            before = len(pending)
            together = SideBySide(self.workers, list(pending.values()), self.config, baseline)
            for rows in together.rows():
                is_baseline_oom |= any((r.backend, r.status) == (baseline, "oom") for r in rows)
                may_fall_back = is_baseline_oom and not self.config.baseline
                rows = list(map(self._held_to_the_peak, rows))
                rows = with_figures(
                    rows, baseline, self.peaks, fall_back=may_fall_back, process_of=self.workers.of
                )
                for row in with_own_baselines(rows, self.selection.olds):
                    del pending[row.backend]
                    yield row
            if len(pending) == before:
                # The damage showed between backends, so only isolation can tell whose it is.
                while pending:
                    yield from self._measure_alone(pending.pop(next(iter(pending))))

    def _held_to_the_peak(self, row: Row) -> Row:
        """Fails a row whose speed is impossible on this hardware."""
        if not (self.peaks and row.samples_ms and row.flops):
            return row
        least_flops = row.flops * row.case.least_flops_share
        work = row.case.dtype, least_flops, statistics.median(row.samples_ms)
        if not self.peaks.impossibility(*work):
            return row
        # The quick measurement that every run makes is too rough to fail a kernel on.
        summary = self._sure_peaks and self._sure_peaks.impossibility(*work)
        if not summary:
            return row
        failure: Accuracy = {"verdict": "fail", "summary": summary}
        return dataclasses.replace(row, accuracy=(row.accuracy or {}) | failure)

    @functools.cached_property
    def _sure_peaks(self) -> Peaks | None:
        return self.workers.shared.ask(FindPeaks(frozenset(), is_thorough=True))

    def _measure_alone(self, entry: PlanEntry) -> Iterator[Row]:
        worker = self.workers.of(entry.backend)
        worker.stop()
        for row in self._measure({entry.backend: entry}):
            if row.latency_ms is None or row.backend in self.selection.baselines.values():
                yield row
            else:
                note = "measured alone, after a failure beside the others, so it has no speedup"
                yield dataclasses.replace(row, warnings=[*(row.warnings or ()), note])
        worker.stop()
