"""The kernels that are to be gated, each with the workers that hold it."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from tritonbench_attn.backends.selection import select
from tritonbench_attn.config import CheckConfig, Config
from tritonbench_attn.gate.driver import Excuse, GateDriver
from tritonbench_attn.gate.old_self import OldSelf
from tritonbench_attn.gate.steps import GateJob
from tritonbench_attn.gate.waivers import Waiver, waived
from tritonbench_attn.problem import Problem
from tritonbench_attn.process.compile_ahead import CompileAhead
from tritonbench_attn.process.pool import Pool
from tritonbench_attn.process.workers import Workers
from tritonbench_attn.results.records import Code, Environment

# More would slow the start on a real GPU, which uses none. The pool adds the rest if it needs them.
_MOST_EARLY_TWINS = 3


@dataclass(frozen=True)
class Subject:
    """A kernel that is to be gated, and who runs it."""

    make_pool: Callable[[], Pool]
    job: GateJob
    is_required: bool = True  # it was asked for, so it must be checked enough
    imported_code: Callable[[], Code] = dict
    ahead: CompileAhead | None = None
    old: "Subject | None" = None  # the same kernel at the revision of --against
    is_unchanged: Callable[[], bool] = lambda: False  # whether it has loaded only what that has


@dataclass(frozen=True)
class Lineup:
    """The kernels of one `check`, loaded and ready."""

    subjects: list[Subject]
    problems: list[Problem]  # the user's own cases
    environment: Environment
    definitions: dict[str, str]  # the file and line of each of the user's kernels


@contextlib.contextmanager
def in_workers(
    config: CheckConfig, make_workers: Callable[[Config], Workers] = Workers
) -> Iterator[Lineup]:
    """Loads the kernels that the config names, each in a worker process."""
    with make_workers(config) as workers:
        runs_every_probe = config.workload.is_default and not config.probes
        if runs_every_probe or config.jobs:
            workers.start_twins(min(config.most_workers - 1, _MOST_EARLY_TWINS))
        workers.load()
        named = [*config.only, *workers.own()]
        problems = [] if config.workload.is_default else workers.problems(named)
        families = {problem.case.family for problem in problems} or {config.workload.family}
        selection = select(
            workers.backends, families, only=config.only, skip=config.skip, kernels=workers.own()
        )
        olds = workers.paired(selection).olds
        workers.keep_only([*selection.backends, *olds.values()])
        subjects = [
            subject_in(workers, name, config, olds.get(name), name in selection.required)
            for name in selection.backends
        ]
        yield Lineup(subjects, problems, workers.environment, workers.definitions)


def subject_in(
    workers: Workers,
    name: str,
    config: CheckConfig,
    old_name: str | None = None,
    is_required: bool = True,
) -> Subject:
    """Makes the subject for a backend that these workers hold, with its old self if it has one."""
    is_loaded_alone = name in workers.kernels.values() and name not in config.only
    selecting = () if is_loaded_alone else ("--only", name)
    command = workers.rerun_command("check", name, *selecting, settings=config)
    jobs, old = config.most_workers, None
    if old_name:
        old = Subject(functools.partial(workers.pool, old_name, jobs), GateJob(old_name, config))
    return Subject(
        functools.partial(workers.pool, name, jobs),
        GateJob(name, config, command, workers.kernel_spec(name)),
        is_required,
        functools.partial(workers.code, [name]),
        workers.compile_ahead(name, jobs),
        old,
        functools.partial(workers.is_unchanged, name),
    )


def open_gate(
    subject: Subject,
    stack: contextlib.ExitStack,
    problems: Sequence[Problem] = (),
    waivers: Sequence[Waiver] = (),
) -> tuple[Pool, GateDriver, OldSelf | None]:
    """Starts a subject's pools, which end with `stack`, and plans its gate."""
    excuses: list[Excuse] = [lambda _, row: waived(row, waivers)]
    old = None
    if subject.old:
        old_pool = stack.enter_context(subject.old.make_pool())
        old = OldSelf(old_pool, subject.old.job, subject.job.config.against or "", problems)
        excuses.append(old.excuse)
    pool = stack.enter_context(subject.make_pool())
    ahead = stack.enter_context(subject.ahead) if subject.ahead else None
    return pool, GateDriver(pool, subject.job, problems, excuses, ahead), old
