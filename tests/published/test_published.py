"""Gates published kernels, unmodified. Every failure must be a fault that their README lists."""

import subprocess
import sys

import pytest

from tests.helpers import ROOT, cli, user_environment
from tests.operators.backends.stand_ins.folders import folder_of
from tritonbench_attn.families.softmax.case import Case

pytestmark = pytest.mark.exhaustive

EXAMPLES = ROOT / "examples/published"


def has_rows_without_keys(case):
    is_masked = case.causal or case.window or case.chunk_size
    return any(q > k and (is_masked or not k) for q, k in case.lengths)


def is_too_large_to_launch(case, found):
    return case.d_head > 128 and "shared memory" in found


# For each fault, whether it accounts for a failure, given the case and what the gate found.
FAULTS = {
    "conch": {
        "top-left causal": lambda case, found: (
            (case.causal or "only in causal" in found) and any(q != k for q, k in case.lengths)
        ),
        "page size": lambda case, found: case.page_size.bit_count() > 1 and "power of 2" in found,
        "small pages": lambda case, found: case.page_size < 16 and "K >= 16" in found,
        "large pages": lambda case, found: case.page_size >= 256 and "shared memory" in found,
        "16-bit sums": lambda case, found: case.seq_len_kv > 128 and "eager budget" in found,
    },
    "vllm": {
        "two-sided window": lambda case, _: (
            case.window and not case.causal and case.window[0] == case.window[1]
        ),
        "ALiBi with sinks": lambda case, _: case.alibi and case.sinks,
        "rows without keys": lambda case, _: has_rows_without_keys(case),
        "overlapping tiles": lambda case, found: (
            case.group_size.bit_count() > 1 and "a race in" in found
        ),
    },
    "sglang": {
        "rows without keys": lambda case, found: (
            (case.top_k or has_rows_without_keys(case)) and not case.sinks and "NaN" in found
        ),
    },
    "sageattention": {
        "counted padding": lambda case, _: not case.causal and case.seq_len_kv % 64,
        "K's scales": lambda case, found: case.causal and "`K_scale`" in found,
    },
    "fla": {"shared memory": is_too_large_to_launch},
    "gpt_oss": {
        "skipped cache": lambda case, _: case.seq_len < case.seq_len_kv,
        "shared memory": is_too_large_to_launch,
    },
}


def faults_behind(library, row):
    case, found = Case.from_dict(row["case"]), row["accuracy"]["summary"]
    return {name for name, accounts_for in FAULTS[library].items() if accounts_for(case, found)}


@pytest.mark.parametrize("library", sorted(FAULTS.keys() - {"sglang"}))
def test_the_gate_finds_the_known_faults_and_no_others(library, tmp_path):
    wrapper = EXAMPLES / f"gate_{library}.py"
    assert len(wrapper.read_text().splitlines()) < 30
    assert_only_known_faults(library, ["--plugin", wrapper], tmp_path)


@pytest.mark.parametrize("backend", ["vllm_unified", "sglang_decode"])
def test_our_adapters_add_no_fault_and_hide_none(backend, tmp_path):
    assert_only_known_faults(backend.partition("_")[0], ["--only", backend], tmp_path)


def assert_only_known_faults(library, selection, tmp_path):
    arguments = ["check", "--arch", "sm_90", *selection]
    found_in = {"PYTHONPATH": str(folder_of(library))}
    done = cli(arguments, tmp_path, save=True, env=found_in, timeout=3600)
    assert done.code == 1, done.stdout + done.stderr
    judged = [row for row in done.rows if row.get("accuracy")]
    failed = [row for row in judged if row["accuracy"]["verdict"] == "fail"]
    assert len(judged) - len(failed) > 50
    assert [row["repro"] for row in failed if not faults_behind(library, row)] == []
    shown = set().union(*(faults_behind(library, row) for row in failed))
    assert shown >= FAULTS[library].keys() - {"overlapping tiles"}  # few generated trials show that


def run_plainly(library, script, *arguments, **env):
    env = user_environment(PYTHONPATH=str(folder_of(library)), CUDA_VISIBLE_DEVICES="", **env)
    command = [sys.executable, EXAMPLES / "faults" / script, *arguments]
    return subprocess.run(command, env=env, capture_output=True, text=True)


@pytest.mark.parametrize("library", ["conch", "vllm", "sglang", "sageattention", "gpt_oss"])
def test_a_plain_script_confirms_the_wrong_answers(library):
    done = run_plainly(library, f"{library}_faults.py", TRITON_INTERPRET="1")
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("library", ["vllm", "sglang"])
def test_a_plain_script_confirms_the_faults_of_linear_attention(library):
    done = run_plainly(library, "linear_faults.py", library, TRITON_INTERPRET="1")
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("library", ["conch", "fla", "gpt_oss"])
def test_a_plain_script_confirms_the_shared_memory(library):
    done = run_plainly(library, "shared_memory.py", library)
    assert done.returncode == 0, done.stdout + done.stderr
