"""What passes between the parent and a worker.

This module holds the requests that every command needs, and each job's folder holds its own. A
module that defines one imports no torch at its top, as the parent imports it too.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING, ClassVar, Generic, NamedTuple, TypeVar

from tritonbench_attn.errors import RunError, UsageError
from tritonbench_attn.problem import Problem
from tritonbench_attn.results.records import FILE, Environment
from tritonbench_attn.workloads.variants import suited_to
from tritonbench_attn.workloads.workload import Workload

if TYPE_CHECKING:
    from tritonbench_attn.process.session import Session

T = TypeVar("T", covariant=True)


class Request(ABC, Generic[T]):
    """A question with one answer. The parent pickles it, and the worker calls `answer`."""

    # If so, the worker skips its checks of what has been imported, which would disturb the timing.
    is_between_samples: ClassVar[bool] = False

    @abstractmethod
    def answer(self, session: "Session") -> T: ...


class Stream(ABC, Generic[T]):
    """A question with any number of answers, each of which is sent as soon as it is known."""

    @abstractmethod
    def answers(self, session: "Session") -> Iterator[T]: ...


class Access(Enum):
    """What the user's code did with a path."""

    READ = auto()
    UPDATED = auto()  # opened to read and to write
    LOOKED_UP = auto()
    LISTED = auto()
    UNSEEN = auto()  # it ran something that may have read any file


class Touch(NamedTuple):
    access: Access
    path: str


@dataclass(frozen=True)
class Reply(Generic[T]):
    value: T
    is_last: bool
    is_healthy: bool  # if not, the worker is replaced once it has answered
    imported: dict[str, str]  # since the last reply: see imports.py
    touched: frozenset[Touch]  # the same, with --against: see revisions/footprint.py


@dataclass(frozen=True)
class Failure:
    """Sent in place of a reply: an error to raise as it is, or the summary of any other."""

    error: UsageError | RunError | str


@dataclass(frozen=True)
class Ping(Request[None]):
    """Asks for nothing. The answer shows that the worker has started, and has loaded its code."""

    def answer(self, session: "Session") -> None:
        return None


@dataclass(frozen=True)
class Installed:
    environment: Environment
    backends: dict[str, str]  # each with its family
    warnings: tuple[str, ...]


@dataclass(frozen=True)
class Describe(Request[Installed]):
    """Asks for the environment. It comes before any user's code, which may change the answer."""

    def answer(self, session: "Session") -> Installed:
        return session.describe()


@dataclass(frozen=True)
class Loaded:
    location: str  # of the file or module, as the user gave it
    flag: tuple[str, ...]  # which loads it again, from any folder; empty if no command can
    kernel: str | None  # the backend's name, for a --kernel
    backends: dict[str, str]  # each that it added, and where its function is defined
    families: dict[str, str]  # of the same
    has_operators: bool
    identity: dict[str, str]  # what tells it from other code under the same backend's name

    @property
    def digest(self) -> str | None:
        return self.identity.get(FILE)


@dataclass(frozen=True)
class Load(Request[Loaded]):
    spec: str
    is_kernel: bool

    def answer(self, session: "Session") -> Loaded:
        return session.load(self)


@dataclass(frozen=True)
class SuitWorkload(Request[Workload]):
    """Asks for a workload with the operator and the variants that a backend implies."""

    backend: str
    workload: Workload

    def answer(self, session: "Session") -> Workload:
        return suited_to(session.backend(self.backend), self.workload)


@dataclass(frozen=True)
class BuildProblems(Request[list[Problem]]):
    workload: Workload
    with_gpu_sizes: bool = False  # whatever the device

    def answer(self, session: "Session") -> list[Problem]:
        return session.build_problems(self.workload, with_gpu_sizes=self.with_gpu_sizes)
