"""Records a trace: of Python by `sys.settrace`, and of interpreted Triton by calls of `at_line`."""

import contextlib
import functools
import sys
import sysconfig
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import torch

from tritonbench_attn.tracing.peeking import Peeker
from tritonbench_attn.tracing.statements import Statement, statements_in
from tritonbench_attn.tracing.trace import Condition, Line, Reading, Trace

_HARNESS = Path(__file__).parents[1]
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))


@dataclass
class _Function:
    """What is known of one function, which says whether it is still worth following."""

    waiting: set[Line] = field(default_factory=set)  # may come next, and have never been reached
    with_conditions: set[Statement] = field(default_factory=set)


class Recorder:
    """Follows the kernel's own code: files that are not installed, and those of `package`.

    Lines add up from trial to trial, so that a function need not be followed once all have run.
    """

    def __init__(self, package: str) -> None:
        self._package = package
        self._reached: set[Statement] = set()
        self._lines: set[Line] = set()
        self._functions: dict[CodeType, _Function] = {}
        self.begin_trial(reads_conditions=False)

    def begin_trial(self, *, reads_conditions: bool) -> None:
        self._reads_conditions = reads_conditions
        self.announced: set[str] = set()  # the interpreted statements that this trial has met
        self._read: set[Statement] = set()
        self._readings: dict[Condition, Reading] = {}
        self._is_partial = False

    def trace(self) -> Trace:
        """Returns this trial's readings, and the lines of all trials so far."""
        followers = (block for statement in self._reached for block in statement.followers)
        passed_over = {block for block in followers if block.start not in self._lines}
        return Trace(set(self._lines), passed_over, self._readings, self._is_partial)

    def note(self, frame: FrameType, plain: Callable[[Any], Any]) -> None:
        """Notes the statement that a frame is about to run."""
        statement = _own_statements(frame.f_code.co_filename, self._package).get(frame.f_lineno)
        if statement is None:
            return
        if statement not in self._reached:
            self._add(statement, self._functions.setdefault(frame.f_code, _Function()))
        if statement.conditions and self._reads_conditions and statement not in self._read:
            self._read.add(statement)
            peeker = Peeker(frame, plain)
            for condition, terms in statement.conditions.items():
                self._readings[condition] = tuple(map(peeker.term, terms))

    def on_call(self, frame: FrameType, event: str, _: Any) -> Any:
        code = frame.f_code
        if code.co_name == "compile_wrapper":  # torch.compile would try to compile this class too
            self._is_partial = True
        if self is not _active or self._is_partial:
            sys.settrace(None)
            return None
        # The lines of a lambda or a comprehension belong to the statement that made it.
        is_own = _own_statements(code.co_filename, self._package) and code.co_name[0] != "<"
        return self._on_line if is_own and self._has_more_to_show(code) else None

    def _on_line(self, frame: FrameType, event: str, _: Any) -> Any:
        if event == "line":
            self.note(frame, _as_it_is)
            frame.f_trace_lines = self._has_more_to_show(frame.f_code)
        return self._on_line

    def _add(self, statement: Statement, function: _Function) -> None:
        self._reached.add(statement)
        self._lines.add(statement.line)
        function.waiting |= {block.start for block in statement.followers}
        function.waiting -= self._lines
        if statement.conditions:
            function.with_conditions.add(statement)

    def _has_more_to_show(self, code: CodeType) -> bool:
        function = self._functions.get(code)
        if function is None or function.waiting:
            return True
        return self._reads_conditions and not function.with_conditions <= self._read


# No context variable: a GPU's backward runs on a thread of autograd's.
_active: Recorder | None = None


@contextlib.contextmanager
def recording(recorder: Recorder | None) -> Iterator[None]:
    """Follows the kernel, unless a debugger or a tool of coverage is following it already."""
    global _active
    if recorder is None or sys.gettrace():
        yield
        return
    _active = recorder
    sys.settrace(recorder.on_call)
    try:
        yield
    finally:
        sys.settrace(None)
        _active = None


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Stops following Python, which would double the time that Triton's interpreter takes."""
    if not (recorder := _active) or sys.gettrace() is None:
        yield
        return
    sys.settrace(None)
    try:
        yield
    finally:
        sys.settrace(recorder.on_call)


def at_line(place: str, plain: Callable[[Any], Any]) -> None:
    """An interpreted kernel calls this before each statement, with a name that is its alone."""
    if _active and place not in _active.announced:
        _active.announced.add(place)
        _active.note(sys._getframe(1), plain)


def follow_backward(output: torch.Tensor) -> None:
    """Has the thread that autograd uses for a GPU be followed too, until the recording ends."""
    if (recorder := _active) and output.device.type != "cpu":
        output.register_hook(lambda _: sys.settrace(recorder.on_call))


@functools.cache
def _own_statements(file: str, package: str) -> dict[int, Statement]:
    path = Path(file)
    if "site-packages" in path.parts or "dist-packages" in path.parts:
        is_own = package in path.parts and package not in ("torch", "triton")
    else:
        is_own = not path.is_relative_to(_STANDARD_LIBRARY)
    return statements_in(file) if is_own and not path.is_relative_to(_HARNESS) else {}


def _as_it_is(value: Any) -> Any:
    return value
