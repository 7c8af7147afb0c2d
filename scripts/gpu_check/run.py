"""Carries out the plan, stage by stage, and keeps the report up to date."""

import json
import os
import subprocess
import time
from pathlib import Path
from typing import Any

from scripts.gpu_check.plan import PROGRAM, Machine, stages
from scripts.gpu_check.progress import Progress
from scripts.gpu_check.report import Report
from scripts.gpu_check.schedule import run_stage
from tritonbench_attn.errors import ExitCode, RunError

GPU_NODES = ("/dev/nvidiactl", "/dev/kfd")


def find_machine() -> Machine:
    done = subprocess.run([*PROGRAM, "list", "backends", "--json"], stdout=subprocess.PIPE)
    if done.returncode:
        raise RunError("`tritonbench-attn list` failed, so nothing else was tried")
    listing: dict[str, Any] = json.loads(done.stdout)
    reasons = {entry["name"]: entry["unavailable"] for entry in listing["backends"]}
    linear = frozenset(e["name"] for e in listing["backends"] if e.get("family") == "linear")
    machine = Machine(listing["environment"], reasons, len(os.sched_getaffinity(0)), linear)
    if not machine.has_gpu and any(map(os.path.exists, GPU_NODES)):
        raise RunError("this machine has a GPU, but torch cannot use it")
    return machine


def check(folder: Path, work: Path, seconds: float) -> ExitCode:
    deadline = time.monotonic() + seconds
    machine = find_machine()
    progress = Progress(folder, work, machine)
    plan = stages(machine)

    def publish() -> Report:
        report = Report(machine, plan, progress)
        progress.publish(report.markdown())
        return report

    try:
        for stage in plan:
            own_deadline = time.monotonic() + stage.most_of_the_time * seconds
            run_stage(stage, progress, min(deadline, own_deadline), publish)
    except KeyboardInterrupt:
        print("interrupted", flush=True)
    report = publish()
    print(f"{report.headline}\n{folder / 'report.md'}")
    return report.exit_code
