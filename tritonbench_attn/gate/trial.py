"""What a family builds its probes from."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import KW_ONLY, dataclass
from typing import Any, Generic, TypeVar

import torch

from tritonbench_attn.backends.backend import BaseBackend
from tritonbench_attn.emulator.virtual_gpu import computes_on_cpu
from tritonbench_attn.gate.generator import Generator
from tritonbench_attn.launches.launch_log import LaunchLog
from tritonbench_attn.problem import BaseCase, Mode
from tritonbench_attn.verify.attempt import BaseAttempt, Evidence
from tritonbench_attn.verify.poison import Poison

BackendT = TypeVar("BackendT", bound=BaseBackend)


@dataclass(frozen=True)
class BaseTrial(ABC):
    """One case and one way of calling a kernel on it, chosen to expose a kind of fault.

    Features that the kernel does not claim are dropped from the case, and its shape is moved to the
    nearest that the kernel takes.
    """

    case: BaseCase
    _: KW_ONLY
    about: tuple[str, ...] = ()  # the features without which it has no point
    backward: bool = True
    dtypes: tuple[str, ...] = ()  # only these; else the kernel's 16-bit ones
    # At the default level it runs in only one of those, if this is given: the one at this index,
    # modulo their number. A probe's trials take turns to save time.
    turn: int | None = None
    poison: Poison = Poison.FILL_ON_CPU
    shrinks: bool = True
    is_traced: bool = True  # the lines of the kernel that it reaches are recorded
    handling: Hashable = None  # only a generated trial has one, and its case has its dtype

    @property
    def is_generated(self) -> bool:
        return self.handling is not None

    @property
    @abstractmethod
    def method(self) -> Hashable:
        """A value that is equal for trials which choose their values and call in the same way."""

    @abstractmethod
    def start(
        self,
        backend: Any,
        case: Any,
        mode: Mode,
        device: torch.device,
        seed: int,
        launches: LaunchLog,
    ) -> tuple[BaseAttempt, Evidence]:
        """Returns the attempt on the case as it was fitted, and the procedure that will make it."""


@dataclass(frozen=True)
class Slip:
    """A usual mistake in a wrapper, which a kernel has if it fails one trial and passes another."""

    text: str
    failing: BaseTrial
    passing: BaseTrial  # the same case, judged as if the mistake were meant


@dataclass(frozen=True)
class BaseScope(Generic[BackendT]):
    """What a probe may look at to choose its trials."""

    backend: BackendT
    device: torch.device
    is_full: bool
    generator: Generator

    def claims(self, keyword: str) -> bool:
        return keyword in self.backend.keywords

    @property
    def has_real_gpu(self) -> bool:
        """Trials that fill a GPU would take a CPU hours."""
        return not computes_on_cpu(self.device)


def kind_of(function: object) -> object:
    """Returns what a recipe or a procedure is, without the parameters that it was made with."""
    function = getattr(function, "func", function)
    return getattr(function, "__code__", type(function))
