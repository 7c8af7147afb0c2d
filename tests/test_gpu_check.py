"""`make gpu-check`: its plan for a real GPU, its report, and being cut off."""

import contextlib
import itertools
import os
import re
import subprocess
import sys
import time

import psutil
import pytest

from scripts.gpu_check.plan import OURS, PROGRAM, Machine, Stage, Step, stages
from scripts.gpu_check.progress import Progress
from scripts.gpu_check.report import Report
from scripts.gpu_check.schedule import run_stage
from tests.helpers import ROOT, cli
from tests.operators.backends.matrix import built_in_backends
from tritonbench_attn import Case, load_results
from tritonbench_attn.backends.backend import BACKENDS
from tritonbench_attn.cli.main import main
from tritonbench_attn.config import CheckConfig
from tritonbench_attn.errors import ExitCode, UsageError
from tritonbench_attn.gate.catalog import choose_probes
from tritonbench_attn.results.row import Row
from tritonbench_attn.results.writer import ResultsWriter

ENVIRONMENT = {"device_type": "cuda", "device_name": "Some GPU", "driver": "1", "versions": {}}
ENVIRONMENT["exclusive"] = False
MISSING = ("flash_", "flashinfer", "xformers")
H100 = Machine(
    ENVIRONMENT,
    {name: "not installed" if name.startswith(MISSING) else None for name in built_in_backends()},
    cores=16,
    linear=frozenset(name for name, each in BACKENDS.items() if each.family == "linear"),
)
PLAN = stages(H100)
STEPS = {step.name: step for stage in PLAN for step in stage.steps}


def value_of(flag, step):
    return step.command[step.command.index(flag) + 1].split(",")


@pytest.fixture
def reopen(tmp_path_factory):
    """Each call is a new command with the same folder."""
    folder = tmp_path_factory.mktemp("out")

    def progress(machine=H100):
        return Progress(folder, tmp_path_factory.mktemp("work"), machine)

    progress.folder = folder
    return progress


def finish(progress, name, *rows, code=0, log=""):
    step = STEPS[name]
    with ResultsWriter(progress.rows_file(step)) as writer:
        writer.start_run({"command": [], "environment": ENVIRONMENT})
        for row in rows:
            writer.add(row)
    progress.log_file(step).write_text(log)
    if code is not None:
        progress.finish(step, code)


def row(backend, probe=None, verdict="pass", summary=None, **fields):
    case = Case.of(batch=1, n_heads=1, seq_len=8, d_head=8)
    accuracy = {"verdict": verdict, "summary": summary}
    identity = {"op": "flash_attention", "case_id": case.id, "mode": "fwd", "case": case}
    return Row(**identity, backend=backend, probe=probe, accuracy=accuracy, **fields)


def section(report, title):
    return report.markdown().partition(f"\n## {title}")[2].partition("\n## ")[0]


def test_timings_come_first_alone_then_what_needs_hardware_on_every_core():
    names = [name for name, step in STEPS.items() if step.kind != "warm-up"]
    assert names[:3] == ["sweep-fwd", "sweep-bwd", "sweep-decode"]
    assert all(value_of("--baseline", STEPS[name]) == ["sdpa_cudnn"] for name in names[:3])
    assert names.index("gate-triton_decode-stream") < names.index("gate-triton_flash-features")
    for stage in PLAN:
        is_timed = any(step.kind == "sweep" or step.name == "do_bench" for step in stage.steps)
        fills_the_gpu = any(step.name == "gate-offsets" for step in stage.steps)
        assert stage.at_once == (1 if is_timed or fills_the_gpu else 16)


def test_the_first_sweeps_wait_for_nothing_that_is_slow_to_compile():
    warm_ups, sweeps = PLAN[:2]
    assert warm_ups.most_of_the_time <= 0.25
    assert [value_of("--only", step)[2:] for step in sweeps.steps] == [
        ["triton_flash", "triton_flash_tma"],
        ["triton_flash", "triton_flash_tma"],
        ["triton_decode"],
    ]


def test_each_timed_case_is_compiled_beforehand_with_the_others():
    def cases(step):
        flags = step.command[: step.command.index("--only")]
        lengths = value_of("--seq-len", step) if "--seq-len" in flags else [None]
        rest = flags[:-2] if "--seq-len" in flags else flags
        names = [name for name in value_of("--only", step) if not name.startswith("sdpa")]
        return {(name, rest, None if name in OURS else n) for name in names for n in lengths}

    for before, stage in itertools.pairwise(PLAN):
        for step in (step for step in stage.steps if step.kind == "sweep"):
            assert cases(step) <= set().union(*map(cases, before.steps))
    assert len(PLAN[0].steps) <= PLAN[0].at_once


@pytest.mark.slow
@pytest.mark.integration
def test_our_kernels_for_the_first_length_serve_the_later_ones(tmp_path):
    first, later = (value_of("--seq-len", STEPS[f"sweep-bwd{end}"]) for end in ("", "-lengths"))
    command = STEPS["sweep-bwd"].command[len(PROGRAM) + 1 :]
    flags = [*command[: command.index("--seq-len")], "--seq-len", ",".join(first + later)]
    done = cli(["inspect", "--arch", "sm_90", "--only", ",".join(OURS[:2]), *flags], tmp_path)
    # It shows a kernel under the first case that compiles it.
    assert re.findall(r"for sm_90, b\d+-h\d+-s(\d+)", done.stdout) == first * 2


def test_a_gpu_in_exclusive_mode_gets_one_step_at_a_time():
    exclusive = Machine(ENVIRONMENT | {"exclusive": True}, H100.unavailable, cores=16)
    assert {stage.at_once for stage in stages(exclusive)} == {1}


def test_the_rehearsal_collects_every_test_file_that_a_gpu_would():
    def folders(machine):
        words = (word for stage in stages(machine) for step in stage.steps for word in step.command)
        return {word for word in words if word.startswith("tests/")}

    cpu = Machine(ENVIRONMENT | {"device_type": "cpu"}, H100.unavailable, cores=2)
    assert folders(cpu) == folders(H100) != set()


@pytest.mark.parametrize(("flags", "folder"), [([], "results/runs/gpu-check"), (["OUT=x"], "x")])
def test_make_ignores_an_out_in_the_environment(flags, folder):
    environment = {"PATH": os.environ["PATH"], "OUT": "/new/for/each/command"}
    shown = subprocess.check_output(["make", "-n", "gpu-check", *flags], cwd=ROOT, env=environment)
    assert shown.decode().split()[-1] == folder


@pytest.mark.parametrize("name", [*OURS, "sdpa_cudnn"])
def test_the_pieces_of_a_gate_hold_every_probe_once(name):
    steps = [step for step in STEPS.values() if name in step.backends]
    probes = [probe for step in steps for probe in value_of("--probe", step)]
    assert sorted(probes) == sorted({*choose_probes(CheckConfig()), "offsets"} - {"invariance"})


def test_a_linear_backend_gets_the_probes_of_its_own_family():
    steps = [step for step in STEPS.values() if "linear_eager" in step.backends]
    probes = [probe for step in steps for probe in value_of("--probe", step)]
    assert sorted(probes) == sorted(choose_probes(CheckConfig(), "linear"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sweep-bwd", "sweep-decode", "sweep-fwd-lengths"])
def test_a_real_gpus_sweep_is_a_valid_command(name, capsys):
    assert main([*STEPS[name].command[len(PROGRAM) :], "--dry-run", "--device", "cpu"]) == 0
    assert "would run" in capsys.readouterr().out


def test_a_run_that_is_cut_off_has_speeds_and_verdicts_but_no_whole_pass(reopen):
    progress = reopen()
    timed = {"latency_ms": 2.0, "speedup": 0.5, "baseline": "sdpa_cudnn"}
    finish(progress, "sweep-fwd", row("triton_flash", **timed))
    finish(progress, "gate-triton_flash-race", row("triton_flash", "race"), code=None)
    with progress.rows_file(STEPS["gate-triton_flash-race"]).open("a") as file:
        file.write('{"kind": "row", "op": "fla')
    report = Report(H100, PLAN, progress)
    progress.publish(report.markdown())
    assert report.exit_code == ExitCode.COULD_NOT_RUN
    assert "vs sdpa_cudnn" in section(report, "Speed") and "0.500x" in section(report, "Speed")
    assert "| triton_flash | pass so far |" in section(report, "Verdicts")
    assert "| triton_decode | nothing checked |" in section(report, "Verdicts")
    assert len(list(reopen.folder.iterdir())) == 3
    assert len(load_results(reopen.folder / "results.jsonl")) == 2


def test_known_faults_are_kept_apart_and_hide_no_other(reopen):
    progress, nan = reopen(), "dq holds 64 NaN or infinite values"
    failed = {"code": 1, "log": "it did not pass: negative_logits\n"}
    finish(progress, "gate-sdpa_cudnn", row("sdpa_cudnn", "negative_logits", "fail", nan), **failed)
    report = Report(H100, PLAN, progress)
    assert report.exit_code == ExitCode.COULD_NOT_RUN
    assert "196678" in section(report, "Libraries' known") and "None" in section(report, "Faults")

    finish(progress, "gate-sdpa", row("sdpa", "window", "fail", nan), **failed)
    ours = row("triton_flash", "negative_logits", "fail", nan)
    finish(progress, "gate-triton_flash-negative_logits", ours, **failed)
    report = Report(H100, PLAN, progress)
    assert report.exit_code == ExitCode.VERDICT_FAILED
    assert "triton_flash on" in section(report, "Faults of ours")
    assert "sdpa on" in section(report, "New failures") and "sdpa" not in section(report, "Faults")


@pytest.mark.parametrize(
    ("name", "code", "log", "is_failure"),
    [
        ("gate-triton_flash-fp8", 3, "nothing was checked of triton_flash\n", False),
        ("gate-triton_flash-lse", 3, "Traceback\nKeyError: 'x'\n", True),
        ("sweep-fwd", 3, "asked for, but ran no case: triton_flash\n", True),
        ("tests-timers-1-of-4", None, "tests/a.py::test_b[x y] FAILED [ 3%]\n", True),
        ("tests-timers-1-of-4", 0, "SKIPPED [1] tests/a.py:3: could not import 'x'\n", True),
        ("tests-timers-1-of-4", 0, "SKIPPED [1] tests/a.py:3: needs two GPUs\n", False),
    ],
)
def test_a_step_can_fail_without_a_failed_row(reopen, name, code, log, is_failure):
    progress = reopen()
    finish(progress, name, code=code, log=log)
    assert (Report(H100, PLAN, progress).exit_code == ExitCode.VERDICT_FAILED) == is_failure


@pytest.mark.slow
def test_a_second_command_does_only_what_is_left(reopen, tmp_path):
    def step(name, then=""):
        program = f"open({str(tmp_path / name)!r}, 'a').write('x'); {then}"
        return Step(name, (sys.executable, "-c", program), "test")

    hangs_once = f"import time; time.sleep(99 * (open({str(tmp_path / 'b')!r}).read() == 'x'))"
    stage, progress = Stage([step("a"), step("b", hangs_once), step("c")]), reopen()
    run_stage(stage, progress, time.monotonic() + 3, lambda: None)
    progress.publish("")
    assert [progress.exit_code(each) for each in stage.steps] == [0, None, None]
    progress = reopen()
    run_stage(stage, progress, time.monotonic() + 60, lambda: None)
    assert [(tmp_path / name).read_text() for name in "abc"] == ["x", "xx", "x"]


def test_a_second_command_compiles_again_only_if_a_sweep_is_left(reopen, tmp_path):
    program = (sys.executable, "-c", f"open({str(tmp_path / 'compiled')!r}, 'a').write('x')")
    stage = Stage([Step("compile", program, "warm-up")], prepares_for=[STEPS["sweep-fwd"]])
    for finishes_the_sweep in (False, True, False):
        progress = reopen()
        for _ in range(2):
            run_stage(stage, progress, time.monotonic() + 60, lambda: None)
        if finishes_the_sweep:
            finish(progress, "sweep-fwd")
        progress.publish("")
    assert (tmp_path / "compiled").read_text() == "xx"


def test_a_step_that_is_cut_off_leaves_no_process_to_disturb_the_next(reopen, tmp_path):
    pid = tmp_path / "pid"
    step = Step(
        "a", ("sh", "-c", f"sleep 99 & echo $! > {pid}.new; mv {pid}.new {pid}; wait"), "test"
    )

    def interrupt():
        while not pid.exists():
            time.sleep(0.01)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_stage(Stage([step]), reopen(), time.monotonic() + 60, interrupt)
    with contextlib.suppress(psutil.NoSuchProcess):
        child, deadline = psutil.Process(int(pid.read_text())), time.monotonic() + 10
        while child.status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline


def test_results_of_another_gpu_and_other_files_are_left_alone(reopen):
    reopen().publish("")
    other = Machine(ENVIRONMENT | {"device_name": "Another GPU"}, {}, 1)
    with pytest.raises(UsageError, match="change of device"):
        reopen(other)
    (reopen.folder / "logs.zip").unlink()
    with pytest.raises(UsageError, match="in use for something else"):
        reopen()
