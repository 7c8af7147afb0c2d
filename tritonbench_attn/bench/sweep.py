"""Runs many problems: split into shards, repeated in fresh workers, and spread over devices."""

import dataclasses
import queue
import threading
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import dataclass

from tritonbench_attn.bench.case_driver import CaseDriver
from tritonbench_attn.bench.requests import RehearseProblem
from tritonbench_attn.phrases import count
from tritonbench_attn.problem import Problem, digest
from tritonbench_attn.progress import log
from tritonbench_attn.results.row import Row


@dataclass(frozen=True)
class Task:
    problem: Problem
    backends: tuple[str, ...]
    repeat: int


def sweep_id(problems: Sequence[Problem], backends: Sequence[str]) -> str:
    """Returns a digest of the plan, which is the same in every shard of one sweep."""
    plan = [f"{problem.op} {problem.case.id} {problem.mode}" for problem in problems]
    return digest("\n".join([*plan, *backends]).encode())


def take_shard(problems: Sequence[Problem], shard: tuple[int, int] | None) -> list[Problem]:
    """Takes every n-th problem, so that each shard gets its share of the long lengths."""
    index, shards = shard or (1, 1)
    return list(problems[index - 1 :: shards])


def missing_tasks(
    problems: Sequence[Problem], backends: Sequence[str], repeats: int, finished: Collection[Row]
) -> list[Task]:
    done = {(row.op, row.case_id, row.mode, row.repeat, row.backend) for row in finished}
    tasks = []
    for repeat in range(repeats):
        for problem in problems:
            key = (problem.op, problem.case.id, problem.mode.value, repeat)
            if missing := tuple(name for name in backends if (*key, name) not in done):
                tasks.append(Task(problem, missing, repeat))
    return tasks


def compile_ahead(
    driver: CaseDriver, done: Task, tasks: Sequence[Task], compiled: set[str]
) -> None:
    """Compiles what the later tasks will launch, for each backend that has just had to compile.

    It waits for that, so that nothing else runs while a backend is timed.
    """
    config, workers = driver.config, driver.workers
    if "compile_time" in config.metrics:  # which would then time a read from the cache
        return
    for name in done.backends:
        ahead = None if name in compiled else workers.compile_ahead(name, config.most_workers)
        architecture = ahead.wanted_for(name) if ahead else None
        if not (ahead and architecture):
            continue
        compiled.add(name)
        left = tasks[tasks.index(done) + 1 :]
        problems = dict.fromkeys(task.problem for task in left if name in task.backends)
        rehearsals = [RehearseProblem(name, p, architecture) for p in problems if p != done.problem]
        if rehearsals:
            log(f"compiling {name} ahead for {count(len(rehearsals), 'case')}")
            with ahead:
                ahead.start(architecture, rehearsals)
                ahead.wait()


def run_tasks(
    tasks: Sequence[Task], drivers: Sequence[CaseDriver], on_row: Callable[[Row], None]
) -> None:
    """Calls `on_row` one at a time, off the main thread, so that no signal can tear a write."""
    todo: queue.SimpleQueue[Task | None] = queue.SimpleQueue()
    for task in tasks:
        todo.put(task)
    for _ in drivers:
        todo.put(None)  # which tells one thread to stop
    lock = threading.Lock()
    compiled: set[str] = set()

    def work(driver: CaseDriver) -> None:
        repeat = None
        while task := todo.get():
            if repeat not in (None, task.repeat):
                driver.workers.restart(driver.selection.backends)
            repeat = task.repeat
            for row in driver.run(task.problem, task.backends):
                with lock:
                    on_row(dataclasses.replace(row, repeat=task.repeat))
            if len(drivers) == 1:  # else it would take the cores from another device's timing
                compile_ahead(driver, task, tasks, compiled)

    with ThreadPoolExecutor(len(drivers)) as pool:
        try:
            futures = [pool.submit(work, driver) for driver in drivers]
            for future in wait(futures, return_when=FIRST_EXCEPTION).done:
                future.result()
        except BaseException:
            for driver in drivers:
                driver.workers.close()  # which ends the other threads
            raise
