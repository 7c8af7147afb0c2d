"""Runs the real command line on a simulated GPU."""

import tempfile
from pathlib import Path

import pytest

from tests.clock import simulation
from tests.helpers import IS_SIMULATED, cli

KERNELS = Path(__file__).with_name("kernels.py")
SMALL = "--batch 1 --n-heads 2 --seq-len 64 --d-head 32 --warmup 0 --rep 1"
SIMULATED_ONLY = [
    pytest.mark.cuda,
    pytest.mark.clock,
    pytest.mark.slow,
    pytest.mark.skipif(not IS_SIMULATED, reason="it needs the simulated clock's known times"),
]


def simulated(arguments, cwd, **settings):
    """`settings` are those of `simulation.environment`."""
    with tempfile.TemporaryDirectory() as folder:
        return cli(arguments, cwd, save=True, env=simulation.environment(folder, **settings))


def latencies(done):
    """By backend and mode, of a run that went well."""
    assert done.code == 0, done.stdout + done.stderr
    timed = (row for row in done.rows if row["status"] != "skipped")
    return {(row["backend"], row["mode"]): row["latency_ms"] for row in timed}
