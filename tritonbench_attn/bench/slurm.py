"""Runs the shards of a sweep as a Slurm job array."""

import math
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tritonbench_attn.errors import ExitCode, RunError, UsageError, import_extra, summarize
from tritonbench_attn.files import make_folder

_DEFAULT_TIME = "240"
_UNLIMITED_MINUTES = 10**9
# The options that need no value. Any other would swallow the next line of the job's script.
_FLAGS = (
    *("contiguous", "exclusive", "get-user-env", "hold", "nice", "no-kill", "no-requeue"),
    *("overcommit", "oversubscribe", "propagate", "reboot", "requeue", "spread-job"),
    "use-min-nodes",
)
_MAX_PAUSE_S = 30
_MAX_FAILED_POLLS = 60  # enough to sit out a restart of the controller
_FILE_DELAY_S = 15  # for a node's last write to show on a shared file system


def shard_file(folder: Path, index: int, count: int) -> Path:
    return folder / f"shard-{index}-of-{count}.jsonl"


def require_usable(options: Sequence[str]) -> None:
    import_extra("submitit", "slurm")
    for tool in ("sbatch", "srun", "squeue"):
        if not shutil.which(tool):
            raise UsageError(f"--slurm: there is no {tool} on the PATH")
    _minutes(str(_sbatch_options(options, gpus=0)["time"]))


def run_shards(
    arguments: Sequence[str], count: int, folder: Path, options: Sequence[str], *, gpus: int
) -> list[str]:
    """Submits `run ARGUMENTS --shard K/N` for each K, and waits. Returns what went wrong."""
    require_usable(options)
    submitit = import_extra("submitit", "slurm")
    sbatch = _sbatch_options(options, gpus)
    minutes = _minutes(str(sbatch["time"]))
    try:
        make_folder(folder.parent)
        folder.mkdir()
    except OSError as error:
        raise UsageError(f"cannot make the new folder {folder}: {error.strerror}") from error

    executor = submitit.SlurmExecutor(folder / "logs")
    # sbatch gets the limit as written. submitit needs minutes, to tell it from a pre-emption.
    executor.update_parameters(
        job_name="tritonbench-attn", time=minutes, additional_parameters=sbatch
    )
    # A run config has been expanded into `arguments` already.
    program = ["env", "-u", "TRITONBENCH_RUN_CONFIG", sys.executable, "-m", "tritonbench_attn"]
    shards = range(1, count + 1)
    commands = [[*program, "run", *arguments, "--shard", f"{k}/{count}"] for k in shards]
    files = [shard_file(folder, k, count) for k in shards]
    try:
        jobs = executor.map_array(_run_shard, commands, files)
    except (submitit.core.utils.FailedJobError, submitit.core.utils.FailedSubmissionError) as error:
        raise RunError(f"Slurm refused the jobs: {summarize(error)}") from error

    try:
        _wait_until_gone(jobs[0].job_id.partition("_")[0])
    except KeyboardInterrupt:
        for job in jobs:
            job.cancel(check=False)
        raise
    for file in files:
        if file.exists() and not file.stat().st_size:  # killed before it wrote its header
            file.unlink()
    deadline = time.monotonic() + _FILE_DELAY_S
    return [
        f"shard {k}/{count} did not end cleanly: see {job.paths.stderr}"
        for k, job in enumerate(jobs, 1)
        if not _ended_cleanly(job, deadline)
    ]


def _run_shard(command: list[str], file: Path) -> int:
    """Runs on the node, and runs again from the top whenever Slurm requeues the job."""
    return subprocess.call([*command, "--resume" if file.exists() else "--save", str(file)])


def _wait_until_gone(job_id: str) -> None:
    # submitit's own wait needs sacct, and ends on the result of a job that is being requeued.
    command = ["squeue", "--all", "--noheader", "--format=%i", f"--jobs={job_id}"]
    # The user's default filters could hide the job.
    environ = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    pause_s, failures = 1.0, 0
    while True:
        asked = subprocess.run(command, capture_output=True, text=True, env=environ)
        is_forgotten = "Invalid job id" in asked.stderr
        if is_forgotten or not (asked.returncode or asked.stdout.strip()):
            return
        failures = failures + 1 if asked.returncode else 0
        if failures == _MAX_FAILED_POLLS:
            raise RunError(
                f"job {job_id} may still be running, but squeue failed: {asked.stderr.strip()}"
            )
        time.sleep(pause_s)
        pause_s = min(1.1 * pause_s, _MAX_PAUSE_S)


def _ended_cleanly(job: Any, deadline: float) -> bool:
    while not job.paths.result_pickle.exists():
        if time.monotonic() >= deadline:
            return False
        time.sleep(1)
    return not job.exception() and job.result() in (ExitCode.OK, ExitCode.VERDICT_FAILED)


def _sbatch_options(options: Sequence[str], gpus: int) -> dict[str, str | bool]:
    chosen: dict[str, str | bool] = {"time": _DEFAULT_TIME}
    for option in options:
        name, equals, value = option.lstrip("-").partition("=")
        if name in _FLAGS and not equals:
            chosen[name] = True
        elif name and value and option.isprintable():
            chosen[name] = value
        else:
            raise UsageError(
                f"--slurm-option takes NAME=VALUE or one of {', '.join(_FLAGS)}, not {option!r}"
            )
    if gpus and not any(name.startswith(("gres", "gpus")) for name in chosen):
        chosen["gpus-per-node"] = str(gpus)
    return chosen


def _minutes(limit: str) -> int:
    """Reads a time limit in any of sbatch's forms, rounded up as sbatch does."""
    if limit.lower() in ("infinite", "unlimited", "-1"):
        return _UNLIMITED_MINUTES
    if not re.fullmatch(r"([0-9]+-)?[0-9]+(:[0-9]+){0,2}", limit):
        raise UsageError(
            f"--slurm-option time takes MINUTES, HH:MM:SS or DAYS-HH:MM:SS, not {limit!r}"
        )
    days, _, clock = limit.rpartition("-")
    parts = [int(part) for part in clock.split(":")]
    units_s = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    seconds = 86400 * int(days or 0) + sum(n * s for n, s in zip(parts, units_s, strict=False))
    return math.ceil(seconds / 60) or _UNLIMITED_MINUTES
