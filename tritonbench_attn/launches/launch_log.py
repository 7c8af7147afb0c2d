"""What the Triton launches of a call are told to do, and what they met. It needs no triton."""

import contextlib
import functools
import importlib.util
import random
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tritonbench_attn.errors import NeedsGpuError
from tritonbench_attn.launches.configs import narrowed
from tritonbench_attn.launches.targets import Target


def in_declared_order(names: Sequence[str]) -> list[str]:
    """Arranges an autotuner's configurations so that it takes its first, and times none."""
    return list(names)


@dataclass(frozen=True)
class Rotation:
    """Puts an autotuner's configurations in order, with the one whose turn it is first.

    Successive turns go through them all, and each lap is shuffled anew.
    """

    seed: str = ""
    turn: int = 0
    is_reversed: bool = False  # two rotations that go opposite ways share the first turns out
    tried: frozenset[str] = frozenset()  # these go last

    def __call__(self, names: Sequence[str]) -> list[str]:
        lap, place = divmod(self.turn, max(1, len(names)))
        shuffled = random.Random(f"{self.seed} {lap} {names}").sample(names, len(names))
        if self.is_reversed:
            shuffled.reverse()
        return sorted(shuffled[place:] + shuffled[:place], key=lambda name: name in self.tried)


class Race(NamedTuple):
    description: str
    line: str  # the file and line of the later access


@dataclass
class LaunchLog:
    configs: tuple[str, ...] = ()  # as --config gives them
    # An autotuner takes the configuration that this puts first. With None it tunes, or if it is
    # interpreted takes its own first.
    arrange: Callable[[Sequence[str]], list[str]] | None = None
    poisons: Callable[[str], bool] = lambda line: False  # this load's undefined lanes are NaN
    target: Target | None = None  # a launch must compile for this GPU
    assembles: bool = True  # and not only pass the front end, but assemble and fit
    size: Hashable = None  # calls of one size share the compiling of each configuration
    retunes: bool = False  # as in use, each new key of an autotuner may bring another configuration
    is_debugging: bool = False  # a kernel may hold a `breakpoint()`, which does not compile
    # An interpreted launch also stands for the configurations that the interpreter cannot tell from
    # its own. Those are only compiled.
    covers_same_configs: bool = False

    offered: dict[str, None] = field(default_factory=dict)  # configurations, in order
    chosen: dict[str, None] = field(default_factory=dict)
    same_configs: dict[str, None] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)  # and why
    poisoned: dict[str, None] = field(default_factory=dict)  # lines
    race: Race | None = None
    needs_gpu: NeedsGpuError | None = None  # even if the backend caught it
    not_compiled: str | None = None  # why a kernel could not be handed to the compiler
    _keys: dict[tuple[str, ...], dict[str, int]] = field(default_factory=dict)

    def order(self, names: Sequence[str], key: str = "") -> list[str] | None:
        """Returns the order in which to try a kernel's configurations, or None to let it tune."""
        wanted = narrowed(names, self.configs)
        if wanted is None and self.arrange is None:
            return None
        ranked = list(names) if wanted is None else wanted
        if self.arrange:
            ranked = self.arrange(ranked)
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
    if on_gpu and (log.configs or log.arrange):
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
