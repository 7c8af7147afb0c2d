"""Answers each request of the protocol."""

import dataclasses
import inspect
import itertools
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING

from tritonbench_attn.backends.backend import BACKENDS, KEYWORDS, Backend
from tritonbench_attn.backends.selection import decide, unavailable_reason
from tritonbench_attn.bench.measurement import Measurement, find_configs, find_peaks, require_timer
from tritonbench_attn.bench.plan import Cost, PlanEntry
from tritonbench_attn.emulator.virtual_gpu import computes_on_cpu
from tritonbench_attn.errors import summarize
from tritonbench_attn.families.softmax.counts import count_work
from tritonbench_attn.gate.catalog import Outline
from tritonbench_attn.hardware.environment import describe_environment
from tritonbench_attn.hardware.memory import too_large
from tritonbench_attn.process import protocol
from tritonbench_attn.process.session import Session
from tritonbench_attn.verify.exceptions import status_of
from tritonbench_attn.workloads.build import build_problems
from tritonbench_attn.workloads.case_options import flag_of
from tritonbench_attn.workloads.operator import OPERATORS
from tritonbench_attn.workloads.rerun import problem_flags, with_whole_paths
from tritonbench_attn.workloads.workload import Problem

if TYPE_CHECKING:
    from tritonbench_attn.gate.engine import Gate


class Handlers:
    def __init__(self, session: Session) -> None:
        self._session, self._measurement = session, Measurement(session)

    def answer(self, request: protocol.Request[object]) -> object:
        session, measurement = self._session, self._measurement
        match request:
            case protocol.Sample(backend):
                return measurement.sample(backend)
            case protocol.Prepare():
                return measurement.prepare(request)
            case protocol.Advance(backend, stage):
                stopped = measurement.advance(backend, stage)
                session.require_revision_in(backend)
                return stopped
            case protocol.Finish(backend, readings):
                return measurement.finish(backend, readings)
            case protocol.Release():
                measurement.release()
                return None
        session.restart_timeouts()
        match request:
            case protocol.Describe():
                environment = describe_environment(session.device)
                return protocol.Installed(environment, tuple(BACKENDS), session.warnings)
            case protocol.Load():
                return session.load(request)
            case protocol.ListOperators():
                return _list_operators()
            case protocol.ListBackend(backend):
                return _list_backend(session, BACKENDS[backend])
            case protocol.BuildProblems(workload, with_gpu_sizes):
                on_cpu = computes_on_cpu(session.device) and not with_gpu_sizes
                problems = build_problems(workload, on_cpu=on_cpu)
                return list(map(with_whole_paths, problems)) if session.guard else problems
            case protocol.RequireTimer(config):
                require_timer(session, config)
                return None
            case protocol.FindPeaks():
                return find_peaks(session, request)
            case protocol.CountWork(problem):
                return _count_work(session, problem)
            case protocol.Decide(entry, is_named):
                return _decide(session, entry, is_named)
            case protocol.FindConfigs(entry, config):
                return find_configs(session, entry, config)
            case protocol.Diagnose(gate_request, examples):
                return self._gate(gate_request).diagnose(examples)
            case protocol.Inspect(problem, compilation):
                from tritonbench_attn.compiler.dry_call import inspect_backend

                found = inspect_backend(session, problem, compilation)
                session.require_revision_in(compilation.backend)
                return found
            case protocol.Capture():
                from tritonbench_attn.capturing.command import capture_model

                return capture_model(request.request, session.device)
        raise TypeError(f"no handler for {request}")

    def run_gate(
        self, request: protocol.RunGate
    ) -> Iterator[Outline | protocol.TrialRow | protocol.GateEnded]:
        session, gate = self._session, self._gate(request)
        yield gate.outline()
        for index, step in itertools.islice(enumerate(gate.all_steps()), request.first_step, None):
            for update in gate.run(step):
                if update.is_final:
                    session.require_distinct_modules()
                is_last = not session.is_healthy and (update.is_final or bool(update.row.verdict))
                yield protocol.TrialRow(index, update.row, update.is_final or is_last)
                if is_last:
                    return
        session.require_revision_in(request.backend)
        yield protocol.GateEnded()

    def _gate(self, request: protocol.RunGate) -> "Gate":
        from tritonbench_attn.gate.engine import Gate
        from tritonbench_attn.gate.kernel import Host

        session, name = self._session, request.backend
        host = Host(lambda: session.running(name), session.restart_timeouts)
        session.restart_timeouts()
        with session.blaming(name):
            backend, config = session.backend(name), request.config
            return Gate(backend, session.device, config, request.problems, request.command, host)


def _count_work(session: Session, problem: Problem) -> Cost:
    refusal = too_large(problem.case, session.device)
    work = None if refusal else count_work(problem.case, session.device)
    return Cost(
        flops=work.flops(problem.mode) if work else None,
        bytes=work.bytes(problem.mode) if work else None,
        headline=OPERATORS[problem.op].headline,
        device=str(session.device),
        flags=tuple(problem_flags(problem)),
        too_large=refusal,
    )


def _decide(session: Session, entry: PlanEntry, is_named: bool) -> PlanEntry:
    try:
        with session.blaming(entry.backend):
            backend = session.backend(entry.backend)
            decision = decide(backend, entry.case, entry.mode, session.device, is_named)
    except (Exception, SystemExit) as error:
        reason = f"in its declaration: {summarize(error)}"
        return dataclasses.replace(entry, obstacle=(status_of(error), reason))
    if decision.skip_reason:
        return dataclasses.replace(entry, obstacle=("skipped", decision.skip_reason))
    obstacle = ("oom", entry.work.too_large) if entry.work.too_large else None
    return dataclasses.replace(entry, obstacle=obstacle, forced=decision.forced)


def _list_operators() -> list[protocol.OperatorEntry]:
    return [
        {"name": op.name, "description": op.description, "flags": list(map(flag_of, op.options))}
        for op in OPERATORS.values()
    ]


def _list_backend(session: Session, backend: Backend) -> protocol.BackendEntry:
    with session.blaming(backend.name):
        unavailable = unavailable_reason(backend, session.device)
        fwd_only = backend.is_fwd_only(session.device)
    return {
        "name": backend.name,
        "description": (inspect.getdoc(backend.function) or "").partition("\n")[0],
        "fwd_only": fwd_only,
        "dtypes": list(backend.claimed_dtypes),
        "features": [keyword for keyword in KEYWORDS if keyword in backend.features],
        "limits": list(_limits(backend)),
        "unavailable": unavailable,
    }


def _limits(backend: Backend) -> Iterator[str]:
    if backend.needs:
        yield f"needs {', '.join(backend.needs)}"
    if backend.head_dims is not None:
        yield f"head dims {_numbers(backend.head_dims)}"
    if backend.unequal_head_dims is False:
        yield "equal head dims"
    if not backend.gqa:
        yield "no grouped heads"
    if not backend.unequal_lengths:
        yield "equal lengths"
    if backend.seq_multiple > 1:
        yield f"lengths in multiples of {backend.seq_multiple}"


def _numbers(values: Collection[int]) -> str:
    if isinstance(values, range) and values:
        return f"{values[0]} to {values[-1]}" + (f" by {values.step}" if values.step > 1 else "")
    return ", ".join(map(str, sorted(values)))
