"""Runs the real command line, as a user would."""

import importlib.metadata
import json
import os
import shlex
import subprocess
import sys
import uuid
from dataclasses import dataclass
from pathlib import Path

import pytest
from packaging.version import Version

from tests.clock import simulation
from tritonbench_attn.emulator import virtual_gpu

ROOT = Path(__file__).parent.parent
COMMAND = [sys.executable, "-m", "tritonbench_attn"]
FORKING = [sys.executable, "-P", str(ROOT / "tests/forking.py")]
TINY = "--device cpu --batch 1 --n-heads 2 --seq-len 32 --d-head 16"
# With this set, the whole test process has virtual GPUs. It is for the tests marked `cuda`.
VIRTUAL_ARCH = os.environ.get("TEST_ARCH")
ON_CUDA = f"--arch {VIRTUAL_ARCH}" if VIRTUAL_ARCH else "--device cuda"
# With this set too, they have the simulated clock. It is for the tests marked `clock`.
IS_SIMULATED = bool(os.environ.get("TEST_CLOCK"))
FAST = "--warmup 0 --rep 1"
WITH_TESTS = {"PYTHONPATH": str(ROOT)}  # for a kernel that imports from tests/
# With any other variable set, a command starts its workers as it does for users.
_SHARED_VARIABLES = {"PYTHONPATH", "PWD", simulation.VARIABLE}


@dataclass
class Finished:
    code: int
    stdout: str
    stderr: str
    rows: list

    def row(self, backend, **fields):
        (row,) = [r for r in self.rows if (fields | {"backend": backend}).items() <= r.items()]
        return row


def read_rows(path):
    lines = Path(path).read_text().splitlines() if Path(path).exists() else []
    return [record for record in map(json.loads, lines) if record["kind"] == "row"]


def line_of(file, text, after=0):
    """`file:number` of the first line that holds `text`."""
    lines = enumerate(Path(file).read_text().splitlines(), 1 + after)
    return f"{file}:{next(number for number, line in lines if text in line)}"


def user_environment(**more):
    """Ours, without what conftest.py set for the tests that run in this process."""
    ours = ("TRITON_INTERPRET", virtual_gpu.VARIABLE)
    return {k: v for k, v in os.environ.items() if k not in ours} | more


def cli(arguments, cwd, *, save=False, env=None, timeout=900):
    """With `save`, the results file is read back into `rows`."""
    is_shared = (env or {}).keys() <= _SHARED_VARIABLES
    program = FORKING if is_shared else COMMAND
    arguments = shlex.split(arguments) if isinstance(arguments, str) else list(map(str, arguments))
    path = Path(cwd) / f"{uuid.uuid4().hex}.jsonl"
    done = subprocess.run(
        [*program, *arguments, *(["--save", str(path)] if save else [])],
        cwd=cwd,
        env=user_environment(**(env or {})),
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    return Finished(done.returncode, done.stdout, done.stderr, read_rows(path))


TEST_KERNELS = f"--plugin {shlex.quote(str(ROOT / 'tests/bench/kernels.py'))}"


def run_test_kernels(arguments, cwd, **options):
    """A quick run of one tiny case, with the backends of tests/bench/kernels.py loaded."""
    return cli(f"{TEST_KERNELS} {TINY} {FAST} {arguments}", cwd, save=True, **options)


def expected_to_fail_from(package, version, reason, *, strict=True):
    """For a test whose premise a newer release has removed. The pinned versions always run it."""
    is_newer = Version(importlib.metadata.version(package)).release >= version
    return pytest.mark.xfail(is_newer, reason=reason, strict=strict)
