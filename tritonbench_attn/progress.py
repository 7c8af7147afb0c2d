"""What goes to stderr: notes, and a progress bar on a terminal or a line now and then in a log."""

import contextlib
import math
import sys
import time
from collections.abc import Callable, Iterator

_LOG_EVERY_SECONDS = 10


def log(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


@contextlib.contextmanager
def progress(total: int, then_seconds: float = 0) -> Iterator[Callable[..., None]]:
    """Yields `advance(label, steps=1)`. After the steps, work may go on for `then_seconds`."""
    pace = _Pace(total, then_seconds)
    if not sys.stderr.isatty():
        yield _logger(pace)
        return

    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

    columns = (BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}", markup=False))
    # Redraws are rare, as they take a core from CPU timings.
    with Progress(
        *columns, console=Console(stderr=True), transient=True, refresh_per_second=1
    ) as bar:
        task = bar.add_task("", total=total)

        def advance(label: str, steps: int = 1) -> None:
            pace.done += steps
            bar.update(task, description=pace.with_time_left(label), completed=pace.shown)

        yield advance


class _Pace:
    """Estimates the time left, from the steps that have been done so far."""

    def __init__(self, total: int, then_seconds: float) -> None:
        self.total, self.done = total, 0
        self._then_seconds = then_seconds
        self._started = self._last_planned_step = time.monotonic()

    @property
    def shown(self) -> int:
        return min(self.done, self.total)  # some steps are only found to be needed on the way

    def with_time_left(self, label: str) -> str:
        now, seconds = time.monotonic(), self._then_seconds
        if 0 < self.done <= self.total:
            self._last_planned_step = now
            seconds += (now - self._started) / self.done * (self.total - self.done)
        seconds -= now - self._last_planned_step
        if not self.done or seconds <= 0:
            return label
        left = f"{math.ceil(seconds)} s" if seconds < 100 else f"{round(seconds / 60)} min"
        return f"{label}; about {left} left"


def _logger(pace: _Pace) -> Callable[..., None]:
    last_logged = time.monotonic()

    def advance(label: str, steps: int = 1) -> None:
        nonlocal last_logged
        pace.done += steps
        if time.monotonic() - last_logged >= _LOG_EVERY_SECONDS:
            last_logged = time.monotonic()
            log(f"[{pace.shown}/{pace.total}] {pace.with_time_left(label)}")

    return advance
