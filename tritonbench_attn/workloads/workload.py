"""What the flags ask for, and the problems that this comes to."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from tritonbench_attn.families.softmax.case import Case
from tritonbench_attn.problem import Mode

DEFAULT_OP = "flash_attention"

# For each option that was given, the values to sweep.
Sweep = Mapping[str, tuple[Any, ...]]


@dataclass(frozen=True, kw_only=True)
class Workload:
    """An empty field was not given."""

    ops: tuple[str, ...] = ()
    dtypes: tuple[str, ...] = ()
    modes: tuple[Mode, ...] = ()
    options: Sweep = field(default_factory=dict, hash=False)
    models: tuple[str, ...] = ()
    shapes: tuple[str, ...] = ()
    inputs: tuple[str, ...] = ()
    suites: tuple[str, ...] = ()
    cases: tuple[str, ...] = ()  # each as JSON
    input_ids: tuple[int, ...] = ()  # one is a start, several are a list
    num_inputs: int | None = None

    @property
    def is_default(self) -> bool:
        """Whether nothing was asked for, dtype and mode aside."""
        return replace(self, dtypes=(), modes=()) == Workload()

    @property
    def is_backward_only(self) -> bool:
        return bool(self.modes) and all(mode.has_backward for mode in self.modes)


@dataclass(frozen=True)
class Problem:
    op: str
    case: Case
    mode: Mode


@dataclass(frozen=True, kw_only=True)
class CaptureRequest:
    model: str
    output: str
    overwrite: bool = False
    text: str | None = None
    seq_len: int | None = None
    decode_steps: int = 0
    dtype: str | None = None  # None: the model's own
