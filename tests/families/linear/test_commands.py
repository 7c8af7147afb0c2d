"""Linear attention through the commands, which have no code of their own for it."""

import re
import shlex
import subprocess
import sys

import pytest

import tritonbench_attn
from tests.families.linear.kernels import chunked
from tests.helpers import FAST, WITH_TESTS, cli, user_environment
from tests.workloads.common import problems

pytestmark = pytest.mark.slow
SMALL = f"--device cpu --seq-len 40 --d-head 16 {FAST}"
KERNELS = """
from tests.families.linear.kernels import chunked


def right(q, k, v, *, log_decay, beta, initial_state=None, state_indices=None):
    return chunked(**locals())


def pads_into_the_last_slot(q, k, v, *, log_decay, beta, initial_state=None, state_indices=None):
    if state_indices is not None:
        state_indices = state_indices % len(initial_state)
    return chunked(**locals())


kept = {}


def keeps_its_decay(q, k, v, *, log_decay, beta):
    return chunked(q, k, v, log_decay=kept.setdefault(0, log_decay.detach().clone()), beta=beta)


def plain(q, k, v):
    return v
"""


@pytest.fixture
def run(tmp_path):
    (tmp_path / "k.py").write_text(KERNELS)
    return lambda arguments, **options: cli(arguments, tmp_path, env=WITH_TESTS, **options)


@pytest.mark.integration
def test_run_times_a_kernel_against_the_eager_baseline_and_every_report_reads_it(run, tmp_path):
    done = run(f"--op linear_attention --variant gdn --bwd --kernel k.py:right {SMALL}", save=True)
    assert done.code == 0, done.stderr
    assert {"GB/s", "TFLOP/s", "tokens/s"} <= set(done.stdout.split())
    row = done.row("right")
    assert (row["baseline"], row["accuracy"]["verdict"]) == ("linear_eager", "pass")
    assert {"state", "dlog_decay", "dbeta"} <= row["accuracy"]["tensors"].keys()
    frame = tritonbench_attn.load_results(tmp_path)
    assert list(frame.variant) == ["gdn", "gdn"]
    assert (frame.tokens_per_s * frame.latency_ms).round().tolist() == [40_000, 40_000]
    for kind in ("markdown", "csv", "html"):
        assert "gdn-b1-h2-s40-d16-bf16" in run(f"report . --format {kind}").stdout
    again = run(shlex.split(row["repro"])[1:] + FAST.split(), save=True)
    assert again.row("right")["case_id"] == row["case_id"]


@pytest.mark.integration
def test_each_timed_call_starts_from_an_untouched_pool(run):
    pool = "--variant gdn --batch 3 --pool-size 4 --padding 1"
    done = run(
        f"--kernel k.py:right --kernel k.py:pads_into_the_last_slot {pool} {SMALL}", save=True
    )
    assert done.row("right")["accuracy"]["verdict"] == "pass"
    assert done.row("pads_into_the_last_slot")["accuracy"]["verdict"] == "fail"
    assert done.code == 1


@pytest.mark.integration
def test_run_fails_a_kernel_that_keeps_a_gate_from_an_earlier_call(run):
    done = run(f"--kernel k.py:keeps_its_decay --variant gdn {SMALL}", save=True)
    assert done.row("keeps_its_decay")["accuracy"]["verdict"] == "fail"


@pytest.mark.integration
def test_a_failure_has_a_rerun_and_a_script_that_both_show_it(run, tmp_path):
    flags = "--kernel k.py:pads_into_the_last_slot --variant gdn --jobs 1"
    done = run(f"check {flags} --probe training --dump out")
    assert done.code == 1
    commands = re.findall(r"tritonbench-attn (check .*)", done.stdout)
    assert len(commands) == 2  # of the trial, and of its smallest case
    assert [run(command).code for command in commands] == [1, 1]

    (script,) = tmp_path.glob("out/*/repro.py")
    repro = {"args": [sys.executable, script], "env": user_environment(**WITH_TESTS)}
    assert subprocess.run(**repro).returncode == 1
    (tmp_path / "k.py").write_text(KERNELS.replace(" % len(initial_state)", ""))
    assert subprocess.run(**repro).returncode == 0


@pytest.mark.integration
def test_against_gates_and_times_a_linear_kernel_at_both_revisions(run, tmp_path):
    for command in ("init -q", "add k.py", "-c user.name=t -c user.email=t@t commit -qm first"):
        subprocess.run(["git", *command.split()], cwd=tmp_path, check=True)
    broken = KERNELS.replace(
        "    return chunked(", "    v = v * (v.shape[3] < 128)\n    return chunked(", 1
    )
    (tmp_path / "k.py").write_text(broken)
    flags = "--kernel k.py:right --variant gdn --against HEAD"
    timed = run(f"{flags} {SMALL} --minutes 0")
    assert timed.code == 1 and "a new failure in the quick gate" in timed.stdout
    assert run(f"check {flags} --probe models --trial 1").code == 1


@pytest.mark.integration
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("check --kernel k.py:right", "gdn or kda: give --variant"),
        ("--kernel k.py:right --op linear_attention", "gdn or kda: give --variant"),
        ("check --kernel k.py:plain --variant gdn", "plain computes softmax attention"),
        ("check --kernel k.py:right --variant gdn --probe window", "has no probe 'window'"),
    ],
)
def test_a_kernel_that_does_not_suit_the_flags_is_a_usage_error(run, arguments, message):
    done = run(arguments)
    assert done.code == 2 and message in done.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--variant gdn --causal", "linear_attention does not take --causal"),
        ("--op flash_attention --variant gdn", "use --op linear_attention"),
        ("--variant gdn --n-heads 6 --n-heads-kv 4", "must be a multiple"),
        ("--variant gdn --pool-size 4 --bwd", "a pool of states has no backward"),
        ("--variant gnd", "unknown variant"),
    ],
)
def test_flags_that_do_not_go_together_are_refused(flags, message):
    with pytest.raises(tritonbench_attn.UsageError, match=message):
        problems(flags)


def test_a_shape_file_may_hold_both_families(tmp_path):
    file = tmp_path / "shapes.csv"
    file.write_text(
        "Variant,n_heads,seq_len,d_head,causal,pool_size\nKDA,2,1,16,,4\n,2,8,16,yes,\n"
    )
    assert [(each.op, each.case.id) for each in problems(f"--shapes {file}")] == [
        ("linear_attention", "kda-b1-h2-s1-d16-bf16-pool4"),
        ("flash_attention", "b1-h2-s8-d16-bf16-causal"),
    ]


def test_the_python_function_takes_a_variant():
    assert "PASS" in tritonbench_attn.check(chunked, variant="gla", probes=["scale"], device="cpu")
    with pytest.raises(tritonbench_attn.UsageError, match="gdn has the gate beta"):
        tritonbench_attn.check(lambda q, k, v, log_decay: v, variant="gdn", device="cpu")
