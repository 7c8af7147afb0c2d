"""How compiling ahead scales with its workers, on real compiles for sm_90. It needs no GPU.

    python benchmarks/compile_ahead.py [--trials 24] [--jobs 2]

It rehearses the first trials of triton_flash's gate into an empty cache, with one worker and then
with several. It exits 1 if they compile different kernels, or are not fast enough.
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

from tritonbench_attn.config import CheckConfig
from tritonbench_attn.gate.requests import MakePlan, RehearseStep
from tritonbench_attn.gate.steps import GateJob
from tritonbench_attn.hardware.host import default_jobs
from tritonbench_attn.process.compile_ahead import CompileAhead
from tritonbench_attn.process.workers import Workers

BACKEND, ARCHITECTURE = "triton_flash", "sm_90"
TARGET = 0.9  # of a speed-up that equals the number of workers


def compile_ahead(trials: int, jobs: int) -> tuple[float, set[str]]:
    """Returns the seconds that it takes, and the keys of the kernels in the cache."""
    config = CheckConfig(arch=ARCHITECTURE)
    job = GateJob(BACKEND, config)
    with Workers(config) as workers, tempfile.TemporaryDirectory() as cache:
        workers.load()
        worker = workers.of(BACKEND)
        steps = [step for step in worker.ask(MakePlan(job, ())).steps if not step.obstacle]
        os.environ["TRITON_CACHE_DIR"] = cache
        started = time.monotonic()
        with CompileAhead(worker, jobs) as ahead:
            ahead.start(ARCHITECTURE, [RehearseStep(job, step) for step in steps[:trials]])
            ahead.wait()
        seconds = time.monotonic() - started
        del os.environ["TRITON_CACHE_DIR"]
        kernels = {file.parent.name for file in Path(cache).glob("*/*.cubin")}
    print(f"{jobs} worker(s): {len(kernels)} kernels in {seconds:.0f} s", flush=True)
    return seconds, kernels


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=24)
    parser.add_argument("--jobs", type=int, default=default_jobs())
    args = parser.parse_args()
    alone, wanted = compile_ahead(args.trials, 1)
    together, compiled = compile_ahead(args.trials, args.jobs)
    speedup, target = alone / together, TARGET * args.jobs
    print(f"{speedup:.2f} times as fast; the target is {target:.1f}")
    return 0 if wanted and compiled == wanted and speedup >= target else 1


if __name__ == "__main__":
    sys.exit(main())
