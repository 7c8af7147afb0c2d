"""`list`: the operators and backends, from their own declarations."""

from dataclasses import dataclass

from tritonbench_attn.config import Config
from tritonbench_attn.process.protocol import (
    BackendEntry,
    ListBackend,
    ListOperators,
    OperatorEntry,
)
from tritonbench_attn.process.supervisor import WorkerLost
from tritonbench_attn.process.workers import Workers
from tritonbench_attn.results.records import Environment


@dataclass(frozen=True)
class Listing:
    environment: Environment
    operators: list[OperatorEntry]
    backends: list[BackendEntry]


def listing(config: Config, *, with_backends: bool) -> Listing:
    """Describing the backends imports their libraries, which is slow."""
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
