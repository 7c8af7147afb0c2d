"""Takes one problem's backends through their stages, and times them in the same shuffled rounds."""

import contextlib
import ctypes
import dataclasses
import functools
import sys
import time
from collections.abc import Callable, Iterator, Sequence

from tritonbench_attn.bench.entry import PlanEntry, cut_short
from tritonbench_attn.bench.requests import (
    Advance,
    Finish,
    Prepare,
    Release,
    Stage,
    Stopped,
    TakeSample,
)
from tritonbench_attn.bench.sampler import Policy, Sampler, Series
from tritonbench_attn.bench.timers import Reading
from tritonbench_attn.config import RunConfig
from tritonbench_attn.process.supervisor import Worker, WorkerLost
from tritonbench_attn.process.workers import Workers
from tritonbench_attn.results.row import Row

_GPU_MIN_WARMUP_MS = 100  # a GPU's clocks take far longer to settle than a kernel takes to run


class _StartAgain(Exception):
    """A worker is lost or spoiled, with backends in it that have no row yet."""


def policy_of(config: RunConfig) -> Policy:
    policy = Policy(warmup_ms=config.warmup, rep_ms=config.rep, sleep_s=config.sleep)
    if config.against is None:
        return policy
    # A repeat removes its processes' bias, which more samples in them cannot, so each is short. It
    # is short in rounds rather than in time, as a busy machine makes a round ten times as long.
    precision = max(policy.precision, config.threshold / 100 / 5)
    return dataclasses.replace(
        policy, precision=precision, max_rounds=200, max_ms=1500, max_warmup_ms=150
    )


class SideBySide:
    def __init__(
        self,
        workers: Workers,
        entries: Sequence[PlanEntry],
        config: RunConfig,
        baseline: str | None,
    ) -> None:
        self._workers, self._config, self._baseline = workers, config, baseline
        self._active = {entry.backend: entry for entry in entries}
        self._processes = self._in_use()
        self._finished: list[Row] = []

    def rows(self) -> Iterator[list[Row]]:
        """Yields rows as they finish, with raw samples only. Those timed together come together.

        If a worker is lost it ends early, and the caller asks again for the backends that lack a
        row.
        """
        with contextlib.suppress(_StartAgain):
            for action in self._actions():
                action()
                yield from self._hand_over()  # at once, so that no crash can lose a failure
        yield from self._hand_over()
        for worker in self._processes:
            if worker.is_running:
                with contextlib.suppress(WorkerLost):
                    worker.ask(Release())

    def _actions(self) -> Iterator[Callable[[], None]]:
        def for_each(stage: Stage) -> Iterator[Callable[[], None]]:
            for backend in list(self._active):
                yield functools.partial(self._advance, backend, stage)

        for worker in self._processes:
            worker.start()  # any that were lost then start side by side
        yield from (functools.partial(self._prepare, worker) for worker in self._processes)
        yield from for_each(Stage.VERIFY)
        yield from for_each(Stage.NVTX if self._config.nvtx else Stage.START_TIMER)
        yield self._sample
        yield from for_each(Stage.OBSERVE)
        if not self._config.no_check:
            yield from for_each(Stage.VERIFY_AGAIN)
        if self._config.trace_folder:
            yield from for_each(Stage.TRACE)
        yield self._finish

    def _prepare(self, worker: Worker) -> None:
        entries = tuple(self._active[backend] for backend in self._backends_in(worker))
        request = Prepare(entries, self._config, is_only_worker=len(self._processes) == 1)
        with self._watching(worker):
            if reason := worker.ask(request):
                for entry in entries:
                    self._stop(cut_short(entry.row(), reason))

    def _advance(self, backend: str, stage: Stage) -> None:
        worker = self._workers.of(backend)
        with self._watching(worker):
            self._note(worker, worker.ask(Advance(backend, stage)))

    def _sample(self) -> None:
        policy, processes = policy_of(self._config), self._in_use()
        if self._workers.environment["device_type"] != "cpu":
            policy = dataclasses.replace(policy, min_warmup_ms=_GPU_MIN_WARMUP_MS)
        if len(processes) > 1:  # a sample then costs an untimed call and a change of process too
            policy = dataclasses.replace(policy, max_ms=2 * policy.max_ms)
        self._series = {name: Series(functools.partial(self._take, name)) for name in self._active}
        with self._taking_turns():
            Sampler(policy, lambda: time.perf_counter() * 1e3).run(self._series, self._baseline)

    @contextlib.contextmanager
    def _taking_turns(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            core = self._common_core()
            taking_turns = self._processes if len(self._processes) > 1 else []
            for worker in taking_turns:
                if core is not None and self._backends_in(worker):
                    stack.enter_context(worker.pinned(core))
                # An idle process's threads spin for a while, and would slow whoever is timed next.
                stack.enter_context(worker.paused())
            yield

    def _common_core(self) -> int | None:
        """Returns the core to pin single-threaded CPU workers to, or None.

        Cores differ in speed and a process stays on its own, which no shuffle cancels. It is the
        core that the scheduler gave this process, so that runs side by side choose different
        ones.
        """
        found = self._workers.environment
        if sys.platform != "linux" or found["device_type"] != "cpu" or found["cpu_threads"] > 1:
            return None
        return int(ctypes.CDLL(None).sched_getcpu())

    def _take(self, backend: str) -> Reading | None:
        worker, reply = self._workers.of(backend), None
        with self._watching(worker):
            reply = worker.ask(TakeSample(backend))
            self._note(worker, reply)
        return reply if isinstance(reply, Reading) else None

    def _finish(self) -> None:
        rows = []
        for backend in list(self._active):
            worker = self._workers.of(backend)
            with self._watching(worker):
                rows.append(worker.ask(Finish(backend, self._series[backend].readings)))
        self._finished += rows

    def _note(self, worker: Worker, reply: object) -> None:
        if isinstance(reply, Stopped):
            self._stop(reply.row)
            if reply.has_spoiled_worker and self._backends_in(worker):
                raise _StartAgain

    @contextlib.contextmanager
    def _watching(self, worker: Worker) -> Iterator[None]:
        try:
            yield
        except WorkerLost as lost:
            suspects = self._backends_in(worker)
            culprit = suspects[0] if len(suspects) == 1 else lost.blamed
            if culprit in suspects:
                self._stop(cut_short(self._active[culprit].row(), lost.reason))
            if self._backends_in(worker):
                raise _StartAgain from None

    def _stop(self, row: Row) -> None:
        del self._active[row.backend]
        self._finished.append(row)

    def _in_use(self) -> list[Worker]:
        return list(dict.fromkeys(map(self._workers.of, self._active)))

    def _backends_in(self, worker: Worker) -> list[str]:
        return [backend for backend in self._active if self._workers.of(backend) is worker]

    def _hand_over(self) -> Iterator[list[Row]]:
        rows, self._finished = self._finished, []
        if rows:
            yield rows
