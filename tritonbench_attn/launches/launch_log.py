"""What the Triton launches of a call are told to do, and what they met. It needs no triton."""

import contextlib
import functools
import importlib.util
import zlib
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from tritonbench_attn.errors import NeedsGpuError
from tritonbench_attn.launches.configs import narrowed
from tritonbench_attn.launches.targets import Target


@dataclass
class LaunchLog:
    configs: tuple[str, ...] = ()  # as --config gives them
    # An autotuner takes its lowest configuration. With None it tunes, or if interpreted takes its
    # first.
    rank: Callable[[str], tuple[int, ...]] | None = None
    poisons: Callable[[str], bool] = lambda line: False  # this load's undefined lanes are NaN
    target: Target | None = None  # a launch must compile for this GPU
    size: Hashable = None  # calls of one size share the compiling of each configuration
    retunes: bool = False  # as in use, each new key of an autotuner may bring another configuration

    offered: dict[str, None] = field(default_factory=dict)  # configurations, in order
    chosen: dict[str, None] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)  # and why
    poisoned: dict[str, None] = field(default_factory=dict)  # lines
    race: str | None = None
    needs_gpu: NeedsGpuError | None = None  # even if the backend caught it
    not_compiled: str | None = None  # why a kernel could not be handed to the compiler
    _keys: dict[tuple[str, ...], dict[str, int]] = field(default_factory=dict)

    def order(self, names: Sequence[str], key: str = "") -> list[str] | None:
        """In which to try one kernel's configurations. None leaves it to the autotuner."""
        wanted = narrowed(names, self.configs)
        if wanted is None and self.rank is None:
            return None
        ranked = sorted(names if wanted is None else wanted, key=self.rank or (lambda _: ()))
        self.offered |= dict.fromkeys(ranked)
        if self.retunes and ranked:
            keys = self._keys.setdefault(tuple(ranked), {})
            turn = keys.setdefault(key, len(keys)) % len(ranked)
            return ranked[turn:] + ranked[:turn]
        return sorted(ranked, key=lambda name: name not in self.chosen)  # calls must agree


# No context variable: a GPU's backward runs on a thread of autograd's.
active: LaunchLog | None = None


@contextlib.contextmanager
def recording(log: LaunchLog, *, on_gpu: bool = False) -> Iterator[LaunchLog]:
    global active
    if on_gpu and (log.configs or log.rank):
        _steer_autotuners()  # the interpreter's repairs do this too
    before, active = active, log
    try:
        yield log
    finally:
        active = before


@functools.cache
def _steer_autotuners() -> None:
    if importlib.util.find_spec("triton"):
        importlib.import_module(f"{__package__}.autotuning").install()


class Spread:
    """Gives each trial the autotuners' configurations that have had the fewest."""

    def __init__(self) -> None:
        self._uses = Counter[str]()
        self.is_unfinished = False  # the latest trial could also run with one that has had none

    def rank(self, seed: int, name: str) -> tuple[int, int]:
        """Ties are shuffled, or two configurations would each keep to one dtype."""
        return self._uses[name], zlib.crc32(f"{name} {seed}".encode()) * 2654435761 % 2**32

    def count(self, log: LaunchLog) -> None:
        tried = [*log.chosen, *log.left_out]
        has_advanced = not all(self._uses[name] for name in tried)
        self._uses.update(tried)
        self.is_unfinished = has_advanced and not all(self._uses[name] for name in log.offered)
