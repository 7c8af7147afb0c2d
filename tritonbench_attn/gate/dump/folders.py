"""The parent's side of --dump: a new folder for each cause, whose script is seen to fail."""

import contextlib
import itertools
import shlex
import subprocess
import sys
from pathlib import Path

from tritonbench_attn.errors import RunError
from tritonbench_attn.gate.requests import Dump
from tritonbench_attn.gate.steps import GateJob, Step
from tritonbench_attn.process.pool import Pool
from tritonbench_attn.process.supervisor import WorkerLost
from tritonbench_attn.progress import log
from tritonbench_attn.results.row import Row

SCRIPT, TENSORS = "repro.py", "tensors.safetensors"
_SECONDS_TO_START = 120

_RERUN_SCRIPT = '''\
"""Runs a failed trial again, and exits 1 while the fault is there.

Repeating the kernel's calls does not show this fault, so this script needs tritonbench-attn.
"""

import subprocess
import sys

RERUN = {words!r}

if not RERUN:
    print("No command can load this kernel: call tritonbench_attn.check on it again.")
    sys.exit(3)
try:
    import tritonbench_attn
except ImportError:
    print("Only tritonbench-attn shows this fault, and it is not installed.")
    sys.exit(3)
sys.exit(subprocess.call([sys.executable, "-m", tritonbench_attn.__name__, *RERUN[1:]]))
'''


def dump(pool: Pool, job: GateJob, step: Step, row: Row, parent: Path) -> Path:
    """Writes a failed row's folder, and returns it. An earlier folder is never written over."""
    try:
        folder = _new_folder(parent, job.backend)
        with contextlib.suppress(WorkerLost):  # the rerun command still shows the fault
            pool.ask(Dump(job, step, row, folder.absolute()))
        if not _reproduces(folder / SCRIPT, job.config.timeout):
            rerun = row.smallest["repro"] if row.smallest else row.repro
            script = _RERUN_SCRIPT.format(words=shlex.split(rerun or ""))
            (folder / SCRIPT).write_text(script, "utf-8")
            log(f"note: only the harness shows the fault of {folder}, so its {SCRIPT} runs that")
    except OSError as error:
        raise RunError(f"cannot write to {parent}: {error.strerror}") from error
    return folder


def _new_folder(parent: Path, name: str) -> Path:
    folders = (parent / f"{name}-{number}" for number in itertools.count(1))
    folder = next(each for each in folders if not each.exists())
    folder.mkdir(parents=True)
    return folder


def _reproduces(script: Path, timeout: float) -> bool:
    """Runs the script, since one that passed a faulty kernel would be worse than none."""
    if not script.exists():
        return False
    command = [sys.executable, str(script), "--same-way"]
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=timeout + _SECONDS_TO_START,
        )
    except subprocess.TimeoutExpired:
        return False
    return done.returncode == 1
