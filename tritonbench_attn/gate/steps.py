"""The gate's plan, as plain data that the parent holds and any worker can carry out."""

import zlib
from collections.abc import Hashable
from dataclasses import dataclass

from tritonbench_attn.config import CheckConfig
from tritonbench_attn.family import DEFAULT_FAMILY
from tritonbench_attn.gate.catalog import CASES
from tritonbench_attn.gate.covering import Space
from tritonbench_attn.problem import BaseCase, Mode
from tritonbench_attn.reasons import Reason
from tritonbench_attn.results.row import Row
from tritonbench_attn.tracing.trace import Trace

StepName = str  # the same in every gate of one kernel with one seed


@dataclass(frozen=True)
class GateJob:
    """One kernel to gate."""

    backend: str
    config: CheckConfig
    command: tuple[str, ...] = ()  # loads and selects this kernel; empty if no command can
    spec: str | None = None  # its `location:function`, if --kernel gave it


@dataclass(frozen=True)
class Step:
    """One trial in one dtype and one mode. Its rows depend only on it, the kernel and the seed."""

    probe: str
    number: int  # of the trial within its probe, from 1
    case: BaseCase  # already inside the kernel's declared limits, unless there is an obstacle
    mode: Mode
    op: str | None = None  # the user's operator, if the case is theirs and may not be changed
    limits: tuple[Reason, ...] = ()  # why the case is not the trial's own
    obstacle: Reason | None = None  # why it cannot run
    is_declined: bool = False  # it cannot run, though the kernel claims all that it is about
    handling: Hashable = None  # of a generated trial, which is then made again from this step alone
    is_large: bool = False  # it needs all the threads and the memory, so it runs alone
    assembles: bool = True  # with --arch, its Triton launches are compiled to machine code
    steered_to: str | None = None  # the kernel's line for which a generated step got another case
    # These two choose among the configurations of Triton's autotuners.
    config_turn: int = 0
    tried_configs: frozenset[str] = frozenset()

    @property
    def has_a_fixed_case(self) -> bool:
        """Whether its case is the point of it, and is not the one that its trial's number gives."""
        return bool(self.op or self.steered_to)

    @property
    def name(self) -> StepName:
        case = self.case.id if self.has_a_fixed_case else self.case.dtype
        return f"{self.probe} {self.number} {case} {self.mode.value}"

    def seed(self, base: int) -> int:
        """Returns a seed that differs between trials, or an answer cached by shape would pass."""
        if (self.probe, self.number) == (CASES, 1):
            return base  # the very values of `run`
        return zlib.crc32(f"{base} {self.probe} {self.number}".encode())


@dataclass(frozen=True)
class Plan:
    """What the gate sets out to check of one kernel."""

    steps: list[Step]
    unclaimed: tuple[str, ...]  # keywords, dtypes and the backward
    convention: str | None = None  # if its signature is another library's
    space: Space | None = None  # which the generated trials are to cover
    left_for_default: int = 0  # at the quick level, the steps that only the default level runs
    family: str = DEFAULT_FAMILY

    @property
    def probes(self) -> list[str]:
        return list(dict.fromkeys(step.probe for step in self.steps))


@dataclass(frozen=True)
class Update:
    """What a worker says while it runs a step."""

    row: Row
    is_final: bool = True  # if not, it is the row to record should the worker die before the next
    offered_configs: tuple[str, ...] = ()  # all that the autotuners could have taken
    trace: Trace | None = None
