"""`--arch`, as a user meets it."""

import json
import shlex
import sys
from pathlib import Path

import pytest

import tritonbench_attn
from tests.helpers import cli, read_rows
from tritonbench_attn.cli.main import main
from tritonbench_attn.emulator.virtual_gpu import runtime
from tritonbench_attn.errors import UsageError
from tritonbench_attn.launches.targets import TARGETS

KERNELS = Path(__file__).with_name("cuda_only.py")
TIMES = (
    *("latency_ms", "samples_ms", "speedup", "host_ms", "wall_ms", "compile_ms"),
    *("roofline_ms", "timer", "clocks", "peak_memory_bytes"),
)
slow = pytest.mark.slow


def check(flags, tmp_path, *names):
    kernels = [word for name in names for word in ("--kernel", f"{KERNELS}:{name}")]
    return cli(["check", *kernels, *flags.split()], tmp_path, save=True)


def verdicts(done, name):
    return {
        row["accuracy"]["verdict"]
        for row in done.rows
        if row["backend"] == name and row["accuracy"]
    }


@slow
@pytest.mark.integration
def test_a_cuda_only_kernel_passes_the_gate_and_streams_are_not_run(tmp_path):
    done = check("--arch sm_90 --dtype bf16", tmp_path, "right")
    assert done.code == 0, done.stdout + done.stderr
    assert "This is a virtual GPU" in done.stdout and "right: PASS" in done.stdout
    assert "not run on the virtual GPU" in done.stdout
    assert {row["status"] for row in done.rows if row["probe"] == "stream"} == {"skipped"}


@slow
@pytest.mark.integration
def test_a_fault_of_one_architecture_fails_there_and_its_command_reruns(tmp_path):
    assert check("--arch sm_90 --probe features", tmp_path, "wrong_on_blackwell").code == 0
    done = check("--arch sm100 --probe features", tmp_path, "wrong_on_blackwell", "right")
    assert done.code == 1 and verdicts(done, "right") == {"pass"}
    failure = next(row for row in done.rows if (row["accuracy"] or {}).get("verdict") == "fail")
    assert cli(shlex.split(failure["repro"])[1:], tmp_path).code == 1


@slow
def test_the_device_probe_uses_the_second_gpu(tmp_path):
    done = check("--arch sm_80 --probe device --trial 2", tmp_path, "on_the_current_device")
    assert done.code == 1
    assert "with inputs on cuda:1 while device 0 is current" in done.rows[0]["reason"]
    assert "raised at:  " + str(KERNELS) in done.stdout


@slow
def test_unwritten_memory_of_a_side_stream_is_caught(tmp_path):
    done = check("--arch sm_90 --probe unwritten", tmp_path, "reads_a_side_streams_memory")
    assert done.code == 1 and "NaN" in done.stdout


@slow
def test_a_fallback_that_was_chosen_at_import_is_no_pass(tmp_path):
    (tmp_path / "k.py").write_text(
        "import contextlib, ctypes, torch\n"
        "with contextlib.suppress(Exception):\n"
        "    ctypes.CDLL(None).cudaLaunchKernel()\n"
        "def attention(q, k, v):\n"
        "    return (torch.softmax(q.float() @ k.float().mT / 8, -1) @ v.float()).to(q.dtype)\n"
    )
    done = cli("check --arch sm_90 --kernel k.py:attention --probe features", tmp_path)
    assert done.code == 3 and "when it was imported" in " ".join(done.stdout.split())


@slow
@pytest.mark.integration
def test_machine_code_is_never_a_pass_or_a_failure(tmp_path):
    names = ("ignores_a_failed_launch", "falls_back", "partly_machine_code")
    done = check("--arch sm_90 --probe features", tmp_path, *names)
    assert done.code == 3
    assert [verdicts(done, name) for name in names] == [set(), set(), {"pass"}]
    assert "partly_machine_code: INCOMPLETE" in done.stdout
    assert all(f"could not check all of {name}" in done.stderr for name in names)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("virtual")
    flags = f"--arch sm_90 --seq-len 32 --kernel {KERNELS}:falls_back --save rows.jsonl"
    flags += " --only aten,sdpa_math,triton_flash,sdpa_cudnn --mode fwd,bwd"
    # Settings for real GPUs must not reach the virtual one.
    real = {"CUDA_VISIBLE_DEVICES": "", "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    done = cli(f"{flags} --output theirs.csv --output-json theirs.json", folder, env=real)
    return done, folder / "rows.jsonl"


@slow
def test_a_run_has_verdicts_and_no_times(saved):
    done, path = saved
    header, rows = json.loads(path.read_text().splitlines()[0]), read_rows(path)
    assert done.code == 3 and "ran no case: falls_back, sdpa_cudnn" in done.stderr
    assert (header["environment"]["virtual"], header["environment"]["peaks"]) == ("sm_90", None)
    assert {row[name] for row in rows for name in TIMES} == {None}
    assert all(row["device"] == "cuda:0" and "--arch sm_90" in row["repro"] for row in rows)
    for row in rows:
        if row["backend"] in ("aten", "sdpa_math", "triton_flash"):
            assert row["accuracy"]["verdict"] in ("pass", "imprecise")
        elif row["mode"] == "fwd":
            assert row["status"] == "skipped" and "machine code" in row["reason"]
    assert "virtual" in done.stdout and "latency" not in done.stdout
    for theirs in ("theirs.csv", "theirs.json"):
        assert "virtual" in path.with_name(theirs).read_text()
    assert tritonbench_attn.load_results(path)["device"].str.contains("virtual").all()


@slow
@pytest.mark.parametrize("name", ["table", "markdown", "csv", "junit", "html"])
def test_each_report_says_virtual(saved, name, capsys):
    if name == "html":
        pytest.importorskip("vl_convert")
    assert main(["report", str(saved[1]), "--format", name]) == 0
    assert "(virtual sm_90)" in capsys.readouterr().out


@slow
@pytest.mark.parametrize("name", ["hud", "github-benchmark", "bencher", "svg"])
def test_formats_that_hold_only_times_refuse_it_and_say_why(saved, name, capsys):
    if name == "svg":
        pytest.importorskip("vl_convert")
    assert main(["report", str(saved[1]), "--format", name]) == 2
    assert "virtual" in capsys.readouterr().err


@slow
def test_compare_says_virtual(saved, capsys):
    assert main(["compare", str(saved[1]), str(saved[1])]) == 0
    assert "NEW is from a virtual GPU" in capsys.readouterr().out


@slow
@pytest.mark.integration
@pytest.mark.parametrize("arch", [name for name, target in TARGETS.items() if target.is_nvidia])
def test_list_answers_for_each_architecture(arch, tmp_path):
    listing = json.loads(cli(f"list backends --json --arch {arch}", tmp_path).stdout)
    assert listing["environment"]["device_name"].endswith(f"(virtual {arch})")
    unavailable = {entry["name"]: entry["unavailable"] for entry in listing["backends"]}
    assert unavailable["triton_flash"] is None and "machine code" in unavailable["sdpa_cudnn"]
    assert (unavailable["triton_flash_tma"] is None) == (int(arch[3:]) >= 90)


@slow
@pytest.mark.integration
def test_the_python_function_takes_an_architecture():
    with pytest.raises(AssertionError, match=r"(?s)virtual GPU.*--arch sm_100"):
        tritonbench_attn.check(f"{KERNELS}:wrong_on_blackwell", arch="sm_100", probes=["features"])
    with pytest.raises(AssertionError, match=r"(?s)lambda did not pass.*virtual GPU") as failure:
        tritonbench_attn.check(lambda q, k, v: q, arch="sm_90", probes=["features"], fail_fast=True)
    assert "rerun" not in str(failure.value)  # no command can load it


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--arch sm_91", "unknown architecture"),
        ("check --arch gfx942", "only an NVIDIA GPU"),
        ("list --arch sm_90 --device cpu", "cuda:0 and cuda:1, not cpu"),
        ("--arch sm_90 --devices 0,cpu", "cuda:0 and cuda:1, not cpu"),
        *(
            (f"--arch sm_90 {flag}", "verdicts, and no times")
            for flag in ("--timer wall", "--cudagraph", "--plot", "--profile", "--no-check")
        ),
        ("--arch sm_90 --baseline aten --max-slowdown 0", "verdicts, and no times"),
        ("--arch sm_90 --latency-measure-mode profiler", "verdicts, and no times"),
    ],
)
def test_what_it_cannot_honour_is_refused(flags, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(flags.split()) == 2
    assert message in capsys.readouterr().err


@slow
def test_without_a_c_compiler_it_exits_2(tmp_path):
    done = cli("list --arch sm_90", tmp_path, env={"CC": "no-such-cc"})
    assert done.code == 2 and "needs a C compiler, and there is no no-such-cc" in done.stderr


@slow
def test_without_a_cuda_build_of_torch_it_exits_2(tmp_path):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").touch()
    (tmp_path / "torch/version.py").write_text("__version__ = '2.13.0+cpu'\ncuda = None\n")
    done = cli("check --arch sm_90", tmp_path, env={"PYTHONPATH": str(tmp_path)})
    assert done.code == 2 and "a CUDA build of torch, and 2.13.0+cpu is not one" in done.stderr


def test_it_needs_linux(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(UsageError, match="needs Linux, and this is darwin"):
        runtime.load(TARGETS["sm_90"], 2)
