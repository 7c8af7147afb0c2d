"""Records a trace: of Python by `sys.settrace`, and of interpreted Triton by calls of `at_line`."""

import contextlib
import functools
import sys
import sysconfig
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from tritonbench_attn.tracing.peeking import Peeker
from tritonbench_attn.tracing.statements import Statement, statements_in
from tritonbench_attn.tracing.trace import Trace

_HARNESS = Path(__file__).parents[1]
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))


class Recorder:
    """Follows the kernel's own code: files that are not installed, and those of `package`."""

    def __init__(self, package: str, *, reads_conditions: bool) -> None:
        self._package, self._reads_conditions = package, reads_conditions
        self._reached: set[Statement] = set()
        self._trace = Trace()

    def trace(self) -> Trace:
        trace = self._trace
        trace.reached = {statement.line for statement in self._reached}
        followers = (block for statement in self._reached for block in statement.followers)
        trace.passed_over = {block for block in followers if block.start not in trace.reached}
        return trace

    def note(self, frame: FrameType, plain: Callable[[Any], Any]) -> None:
        """Notes the statement that a frame is about to run."""
        statement = _own_statements(frame.f_code.co_filename, self._package).get(frame.f_lineno)
        if statement is None or statement in self._reached:
            return
        self._reached.add(statement)
        if self._reads_conditions and statement.conditions:
            peeker = Peeker(frame, plain)
            for condition, terms in statement.conditions.items():
                self._trace.readings[condition] = tuple(map(peeker.term, terms))

    def on_call(self, frame: FrameType, event: str, _: Any) -> Any:
        code = frame.f_code
        if code.co_name == "compile_wrapper":  # torch.compile would try to compile this class too
            self._trace.is_partial = True
        if self is not _active or self._trace.is_partial:
            sys.settrace(None)
            return None
        # The lines of a lambda or a comprehension belong to the statement that made it.
        if _own_statements(code.co_filename, self._package) and not code.co_name.startswith("<"):
            return self._on_line
        return None

    def _on_line(self, frame: FrameType, event: str, _: Any) -> Any:
        if event == "line":
            self.note(frame, _as_it_is)
        return self._on_line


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


def at_line(plain: Callable[[Any], Any]) -> None:
    """An interpreted kernel calls this before each of its statements."""
    if _active:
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
