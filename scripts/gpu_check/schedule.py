"""Runs the steps of a stage that are left to do, some at once, until a deadline."""

import os
import signal
import subprocess
import time
from collections.abc import Callable, Sequence

from scripts.gpu_check.plan import Stage, Step
from scripts.gpu_check.progress import Progress
from scripts.gpu_check.site_folder import ROOT

_POLL_SECONDS = 0.2
_PUBLISH_SECONDS = 5


def run_stage(
    stage: Stage, progress: Progress, deadline: float, publish: Callable[[], object]
) -> None:
    """A step that is cut short keeps its rows for the report, and starts over next time."""
    if stage.prepares_for is not None and not _left(stage.prepares_for, progress):
        return
    waiting = _left(stage.steps, progress)
    running: list[tuple[Step, subprocess.Popen[bytes]]] = []
    next_publication = 0.0
    try:
        while (waiting or running) and time.monotonic() < deadline:
            while waiting and len(running) < stage.at_once:
                step = waiting.pop(0)
                running.append((step, _start(step, progress, shares_cores=stage.at_once > 1)))
            time.sleep(_POLL_SECONDS)
            for step, process in list(running):
                if process.poll() is None:
                    continue
                running.remove((step, process))
                progress.finish(step, process.returncode)
                print(f"{step.name}: exit {process.returncode}", flush=True)
            if time.monotonic() > next_publication:
                publish()
                next_publication = time.monotonic() + _PUBLISH_SECONDS
    finally:
        for _, process in running:
            # With the commands that a test started, which would disturb the next step's timing.
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _left(steps: Sequence[Step], progress: Progress) -> list[Step]:
    return [step for step in steps if progress.exit_code(step) is None]


def _start(step: Step, progress: Progress, *, shares_cores: bool) -> "subprocess.Popen[bytes]":
    rows = progress.rows_file(step)
    rows.unlink(missing_ok=True)
    one_core = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    with progress.log_file(step).open("w") as log:
        return subprocess.Popen(
            [*step.command, *(["--save", str(rows)] if step.saves_rows else [])],
            cwd=ROOT,
            env=os.environ | (one_core if shares_cores else {}) | step.environment,
            process_group=0,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
        )
