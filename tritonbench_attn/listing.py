"""`list`: the operators and backends, from their own declarations."""

import inspect
from dataclasses import dataclass
from typing import TYPE_CHECKING, NotRequired, TypedDict

from tritonbench_attn.backends.backend import BACKENDS
from tritonbench_attn.backends.selection import unavailable_reason
from tritonbench_attn.config import Config
from tritonbench_attn.process.protocol import Request
from tritonbench_attn.process.supervisor import WorkerLost
from tritonbench_attn.process.workers import Workers
from tritonbench_attn.results.records import Environment
from tritonbench_attn.workloads.case_options import flag_of
from tritonbench_attn.workloads.operator import OPERATORS

if TYPE_CHECKING:
    from tritonbench_attn.process.session import Session


class OperatorEntry(TypedDict):
    name: str
    description: str
    flags: list[str]


class BackendEntry(TypedDict):
    """A backend as `list` shows it. If it crashes its worker, only the required keys are set."""

    name: str
    family: NotRequired[str]
    description: NotRequired[str]
    fwd_only: NotRequired[bool]
    dtypes: NotRequired[list[str]]
    features: NotRequired[list[str]]
    limits: NotRequired[list[str]]
    unavailable: str | None


@dataclass(frozen=True)
class ListOperators(Request[list[OperatorEntry]]):
    """Asks for every operator that the worker has loaded."""

    def answer(self, session: "Session") -> list[OperatorEntry]:
        return [
            {
                "name": op.name,
                "description": op.description,
                "flags": list(map(flag_of, op.options)),
            }
            for op in OPERATORS.values()
        ]


@dataclass(frozen=True)
class ListBackend(Request[BackendEntry]):
    backend: str

    def answer(self, session: "Session") -> BackendEntry:
        backend = BACKENDS[self.backend]
        session.restart_timeouts()
        with session.blaming(backend.name):
            unavailable = unavailable_reason(backend, session.device)
            fwd_only = backend.is_fwd_only(session.device)
        return {
            "name": backend.name,
            "family": backend.family,
            "description": (inspect.getdoc(backend.function) or "").partition("\n")[0],
            "fwd_only": fwd_only,
            "dtypes": list(backend.claimed_dtypes),
            "features": backend.list_claims(),
            "limits": list(backend.list_limits()),
            "unavailable": unavailable.text if unavailable else None,
        }


@dataclass(frozen=True)
class Listing:
    environment: Environment
    operators: list[OperatorEntry]
    backends: list[BackendEntry]


def listing(config: Config, *, with_backends: bool) -> Listing:
    """Lists the operators, and if asked the backends, whose libraries are slow to import."""
    with Workers(config, runs_installed=with_backends) as workers:
        workers.load()
        operators = workers.planner.ask(ListOperators())
        backends = [_entry(workers, name) for name in workers.backends if with_backends]
    return Listing(workers.environment, operators, backends)


def _entry(workers: Workers, name: str) -> BackendEntry:
    try:
        return workers.of(name).ask(ListBackend(name))
    except WorkerLost as lost:
        return {"name": name, "unavailable": f"on loading its library, {lost.reason}"}
