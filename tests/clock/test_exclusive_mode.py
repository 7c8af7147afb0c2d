"""A GPU in EXCLUSIVE_PROCESS mode gives a context to one process at a time."""

import fcntl

import pytest

from tests.clock import simulation
from tests.clock.kernels import FORWARD_MS
from tests.clock.running import SMALL, latencies, simulated
from tests.helpers import cli
from tests.revisions.repository import Repository

pytestmark = [pytest.mark.slow, pytest.mark.integration]
MODE = "EXCLUSIVE_PROCESS"
PLAIN = "from tests.clock.kernels import Timed\n{}\ndef attention(q, k, v):\n    {}\n"
PLAIN += "    return Timed.apply(q, k, v)\n"


def write_kernel(file, at_import="", at_call=""):
    file.parent.mkdir(exist_ok=True)
    file.write_text(PLAIN.format(at_import, at_call))


def test_kernels_and_plugins_are_timed_beside_the_baseline_in_one_process(tmp_path):
    write_kernel(tmp_path / "k.py")
    flags = "--plugin tests.clock.kernels --kernel k.py:attention --only aten,known,attention"
    done = simulated(f"{flags} {SMALL} --repeats 2", tmp_path, exclusive=True)
    found = latencies(done)
    assert found["attention", "fwd"] == found["known", "fwd"] == pytest.approx(FORWARD_MS)
    speedup = done.row("attention", repeat=1)["speedup"]
    assert speedup == pytest.approx(found["aten", "fwd"] / FORWARD_MS, rel=1e-3)
    assert done.stderr.count(MODE) == 1 and "share one process" in done.stderr


def test_the_gate_takes_a_kernel_and_an_installed_backend(tmp_path):
    write_kernel(tmp_path / "k.py")
    flags = "--kernel k.py:attention --only aten,attention --batch 1 --n-heads 2 --seq-len 16"
    done = simulated(f"check {flags}", tmp_path, exclusive=True)
    assert done.code == 0, done.stdout + done.stderr
    assert {row["backend"] for row in done.rows if row["accuracy"]} == {"aten", "attention"}


def test_each_kernel_keeps_its_own_torch_switches(tmp_path):
    matmul, math = "torch.backends.cuda.matmul", "torch.backends.cuda.math_sdp_enabled()"
    at_import_and_call = {
        "a": (
            f"{matmul}.allow_tf32 = True; torch.backends.cuda.enable_math_sdp(False)",
            f"assert {matmul}.allow_tf32 and not {math}",
        ),
        "b": (f"{matmul}.fp32_precision = 'tf32'", f"assert {matmul}.fp32_precision == 'tf32'"),
        "c": ("torch.set_default_dtype(torch.half)", "assert torch.ones(1).dtype == torch.half"),
        "d": ("", f"assert {math} and not {matmul}.allow_tf32 and torch.ones(1).itemsize == 4"),
    }
    for name, (at_import, at_call) in at_import_and_call.items():
        write_kernel(tmp_path / f"{name}.py", f"import torch\n{at_import}", at_call)
    kernels = " ".join(f"--kernel {name}={name}.py:attention" for name in at_import_and_call)
    assert len(latencies(simulated(f"{kernels} {SMALL}", tmp_path, exclusive=True))) == 5


def test_a_plugin_that_only_sets_up_reaches_every_backend(tmp_path):
    tf32 = "torch.backends.cuda.matmul.allow_tf32"
    (tmp_path / "set_up.py").write_text(f"import torch\n{tf32} = True\n")
    write_kernel(tmp_path / "k.py", "import torch", f"assert {tf32}")
    flags = f"--plugin set_up.py --kernel k.py:attention {SMALL}"
    assert len(latencies(simulated(flags, tmp_path, exclusive=True))) == 2


@pytest.mark.parametrize("when", ["at_import", "at_call"])
def test_two_helpers_of_one_name_are_refused_rather_than_mixed_up(when, tmp_path):
    for name in ("ours", "theirs"):
        write_kernel(tmp_path / name / "kernel.py", **{when: "import helper"})
        (tmp_path / name / "helper.py").touch()
    kernels = "--kernel a=ours/kernel.py:attention --kernel b=theirs/kernel.py:attention"
    done = simulated(f"{kernels} {SMALL}", tmp_path, exclusive=True)
    assert done.code == 2 and {row["status"] for row in done.rows} <= {"skipped"}
    assert all(text in done.stderr for text in (MODE, "ours/helper.py", "theirs/helper.py"))


def test_files_of_one_name_that_are_not_imported_do_no_harm(tmp_path):
    for name in ("ours", "theirs"):
        write_kernel(tmp_path / name / "kernel.py")
        (tmp_path / name / "triton.py").touch()
    kernels = "--kernel a=ours/kernel.py:attention --kernel b=theirs/kernel.py:attention"
    assert len(latencies(simulated(f"{kernels} {SMALL}", tmp_path, exclusive=True))) == 3


def test_a_gpu_that_another_job_holds_is_named_as_the_cause(tmp_path):
    with open(tmp_path / "context", "w") as context:
        fcntl.flock(context, fcntl.LOCK_EX)
        done = cli(SMALL, tmp_path, env=simulation.environment(tmp_path, exclusive=True))
    assert done.code == 3 and f"{MODE} mode, and another process holds it" in done.stderr


def test_against_says_why_it_cannot_run(tmp_path):
    Repository(tmp_path).commit({"k.py": PLAIN.format("", "")})
    done = simulated(f"--kernel k.py:attention --against HEAD {SMALL}", tmp_path, exclusive=True)
    assert done.code == 3 and MODE in done.stderr and "--against needs" in done.stderr
