"""What goes to stderr: notes, and a progress bar on a terminal or a line now and then in a log."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

_LOG_EVERY_SECONDS = 10


def log(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


@contextlib.contextmanager
def progress(total: int) -> Iterator[Callable[..., None]]:
    """Yields `advance(label, steps=1)`."""
    if not sys.stderr.isatty():
        yield _logger(total)
        return

    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    label_column = TextColumn("{task.description}", markup=False)
    columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), label_column)
    # Redraws are rare, as they take a core from CPU timings.
    with Progress(
        *columns, console=Console(stderr=True), transient=True, refresh_per_second=1
    ) as bar:
        task = bar.add_task("", total=total)
        yield lambda label, steps=1: bar.update(task, description=label, advance=steps)


def _logger(total: int) -> Callable[..., None]:
    done, last_logged = 0, time.monotonic()

    def advance(label: str, steps: int = 1) -> None:
        nonlocal done, last_logged
        done += steps
        if time.monotonic() - last_logged >= _LOG_EVERY_SECONDS:
            last_logged = time.monotonic()
            log(f"[{done}/{total}] {label}")

    return advance
